"""Budgets, running out of memory, and results too large to hold."""

import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import gradcli
from gradcli.arguments import parsed_size
from gradcli.engine import memory
from gradcli.engine.moments import Moments
from gradcli.engine.reading import Reader


class Cramped(nn.Module):
    """Runs out of memory on more than `most` samples, from the first batch with a 9 in it on."""

    def __init__(self, where=None, most=5, width=6):
        super().__init__()
        self.first, self.last = nn.Linear(4, width), nn.Linear(width, 3)
        self.where, self.most, self.sizes = where, most, Sizes()

    def check(self, count):
        if count > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def forward(self, x):
        self.sizes.seen.append(len(x))
        hidden = self.first(x).tanh()
        if self.where == "forward":
            self.check(len(x))
        if self.where == "backward":
            hidden.grad_fn.register_prehook(lambda _: self.check(len(x)))
        return self.last(hidden)


class Sizes:
    def __init__(self):
        self.seen = []


def _problem(count=40, **model):
    torch.manual_seed(0)
    data = torch.randn(count, 4), torch.arange(count) % 3
    return gradcli.Problem(Cramped(**model), data, dtype="float64")


def _assert_same(found, expected):
    pd.testing.assert_frame_equal(found.table, expected.table, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(
    "name", ["sample_grads", "variance", "grads", "hessian_diag", "jacobian", "spectrum"]
)
def test_running_out_halves_the_batch_and_counts_nothing_twice(name, where):
    analysis = getattr(gradcli, name)
    result = analysis(_problem(where=where), batch_size=16)
    _assert_same(result, analysis(_problem(), batch_size=1))
    assert "Memory ran out" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("name", "options"), [("sample_grads", {}), ("variance", {}), ("hessian_diag", {"kind": "ggn"})]
)
def test_samples_that_each_fill_the_budget_are_probed_as_a_pair_and_only_forward(name, options):
    analysis = partial(getattr(gradcli, name), params="first.bias", **options)
    problem = _problem(5, where="backward", most=1, width=100_000)
    result = analysis(problem, memory="1MB")
    assert max(problem.model.sizes.seen) == 2 and "Memory ran out" not in " ".join(result.notes)
    _assert_same(result, analysis(_problem(5, width=100_000)))


def test_a_model_that_needs_a_batch_under_a_budget():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    problem = gradcli.Problem(model, (torch.randn(9, 4), torch.arange(9) % 3), mode="train")
    _assert_same(gradcli.sample_grads(problem, memory="1MB"), gradcli.sample_grads(problem))


def test_a_smaller_size_is_remembered():
    problem = _problem(where="forward")
    gradcli.variance(problem, batch_size=8)
    assert problem.model.sizes.seen.count(8) == 1


def test_running_out_halfway_through_a_total_counts_nothing_twice(monkeypatch):
    expected, add = gradcli.variance(_problem()), Moments.add

    def failing(self, pieces, count):
        add(self, pieces, count)
        if count > 5 and self.count > 20:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Moments, "add", failing)
    _assert_same(gradcli.variance(_problem(), batch_size=8), expected)


def test_the_hosts_allocator_failing_inside_a_layer_is_running_out_too():
    expected, problem = gradcli.variance(_problem()), _problem()
    greedy = nn.Upsample(size=1 << 50)
    problem.model.where, problem.model.check = (
        "forward",
        lambda n: n > 5 and greedy(torch.ones(1, 1, 1)),
    )
    result = gradcli.variance(problem)
    _assert_same(result, expected)
    assert "Memory ran out" in " ".join(result.notes)


def test_no_room_for_one_sample_is_a_short_error():
    with pytest.raises(gradcli.RunError, match="even with the smallest batch"):
        gradcli.variance(_problem(where="forward", most=0))


def test_a_batch_of_interacting_samples_is_never_halved():
    problem = _problem(where="forward")
    problem.model.last = nn.Sequential(nn.BatchNorm1d(6), problem.model.last)
    with pytest.raises(gradcli.RunError, match="samples interact"):
        gradcli.sample_grads(problem, mode="train", batch_size=8)


@pytest.mark.parametrize("batch_size", ["auto", 256])
def test_a_budget_shrinks_batches_and_not_results(batch_size):
    free, tight = _problem(256, width=4000), _problem(256, width=4000)
    result = gradcli.variance(tight, memory="100MB", batch_size=batch_size)
    _assert_same(result, gradcli.variance(free, batch_size=batch_size))
    assert max(tight.model.sizes.seen) <= 16 < max(free.model.sizes.seen)
    assert "--memory 100 MB is less than" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("text", "size"), [("4GB", 4e9), ("1.5 GiB", 1.5 * 2**30), ("512m", 512e6), (2e9, 2e9)]
)
def test_sizes(text, size):
    assert parsed_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GB", "4", "1e999", "4XB"])
def test_a_bad_size_is_refused(text):
    with pytest.raises(gradcli.InputError, match="such as 4GB"):
        gradcli.grads(_problem(), memory=text)


def test_a_table_larger_than_memory_is_refused_before_the_pass(monkeypatch):
    monkeypatch.setattr(memory, "_host_free", lambda: 10**8)
    problem = _problem(1000, width=500)
    with pytest.raises(gradcli.InputError, match=r"4,003,000 rows would take .* 100 MB is free"):
        gradcli.buckets(problem, bucket_size=1, draw_size=1, draws=1000)
    assert max(problem.model.sizes.seen) <= 3


def test_a_file_larger_than_the_free_disk_is_refused(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(gradcli.InputError, match=r"16\.4 kB, and the disk has 10 kB free"):
        gradcli.sample_grads(_problem(), save=tmp_path / "g.npy")
    assert not list(tmp_path.iterdir())


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return torch.randn(4) + np.random.rand(), index % 3


def test_reading_ahead_as_on_a_gpu_changes_no_random_draw(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 3))
    problem = gradcli.Problem(model, Noisy(), mode="train", batch_size=4)
    expected, readers = gradcli.sample_grads(problem), []

    def ahead(samples, seed, ahead):
        readers.append(Reader(samples, seed, True))
        return readers[-1]

    monkeypatch.setattr("gradcli.engine.session.Reader", ahead)
    _assert_same(gradcli.sample_grads(problem), expected)
    assert readers[0]._thread._threads
