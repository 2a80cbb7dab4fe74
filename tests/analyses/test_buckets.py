import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import gradcli
from gradcli.engine import chunks
from tests import oracle
from tests.analyses.given import drawn, with_gradients
from tests.models import labelled
from tests.oracle import assert_close

FIGURES = ["size", "norm", "mean", "sigma", "max_abs", "kurtosis"]


def by_loop(vectors, size):
    """A row of `FIGURES` for each bucket of each vector."""
    rows = []
    for vector in vectors:
        for v in np.split(vector, range(size, len(vector), size)):
            r = v / np.linalg.norm(v)
            kurtosis = np.mean((r - r.mean()) ** 4) / r.var() ** 2
            rows.append(
                [len(v), np.linalg.norm(v), r.mean(), r.std(ddof=1), abs(r).max(), kurtosis]
            )
    return pd.DataFrame(rows, columns=FIGURES)


def assert_rows(table, expected, tolerance=1e-9):
    for name in FIGURES:
        assert_close(table[name], expected[name], tolerance)


def test_check_values():
    problem = with_gradients([[1, 2, 3, 4, -1, 1, 0, 2]])
    table = gradcli.buckets(problem, bucket_size=4, draw_size=1).table
    wanted = [[5.47723, 0.45644, 0.23570], [2.44949, 0.20412, 0.52705]]
    np.testing.assert_allclose(table[["norm", "mean", "sigma"]], wanted, atol=5e-6)
    pooled = gradcli.buckets(problem, "model", bucket_size=4, draw_size=1).table
    np.testing.assert_allclose(pooled[["mean", "sigma"]], [[0.33028, 0.35355]], atol=5e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the loop's, on a one-element bucket
@pytest.mark.parametrize("scope", ["param", "model"])
@pytest.mark.parametrize("draw_size", [1, 3])
def test_against_a_loop_in_row_major_order(scope, draw_size, float64, monkeypatch):
    monkeypatch.setattr(chunks, "BUDGETS", {"cache": 64, "host": 128})
    layers = nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)
    model, data = nn.Sequential(*layers), labelled(torch.randn(10, 2, 3, 3))
    grads = oracle.loop(model, data)
    parts = [g.numpy() for g in grads.values()] if scope == "param" else [oracle.joined(grads)]
    parts = parts if draw_size == 1 else [drawn(part, draw_size) for part in parts]
    problem = gradcli.Problem(model.to(memory_format=torch.channels_last), data, batch_size=4)
    with torch.device("meta"):  # a tensor made without a device would fail
        table = gradcli.buckets(problem, bucket_size=7, scope=scope, draw_size=draw_size).table
    assert_rows(table, by_loop([vector for draw in zip(*parts) for vector in draw], 7))
    assert table["name"].unique().tolist() == (list(grads) if scope == "param" else ["model"])
    assert table["draw"].is_monotonic_increasing and table["draw"].max() == 10 // draw_size - 1


def test_draws_that_arrive_out_of_order_keep_their_samples():
    rows = np.random.default_rng(0).normal(size=(9, 6))
    problem = with_gradients(rows, batch_size=2)
    problem.samples.lengths = np.arange(9)  # longer samples are batched first
    table = gradcli.buckets(problem, draw_size=1, draws=5).table
    assert table["draw"].tolist() == list(range(5)) and table["sample"].is_monotonic_increasing
    assert_rows(table, by_loop(rows[table["sample"]], 1024))


def test_zero_and_one_element_buckets():
    problem = with_gradients([[0, 0, 3, 4, -2]])
    table = gradcli.buckets(problem, bucket_size=2, draw_size=1).table
    nan, sigma = np.nan, 0.2 / 2**0.5
    wanted = [[2, 0, nan, nan, nan, nan], [2, 5, 0.7, sigma, 0.8, 1], [1, 2, -1, nan, 1, nan]]
    assert_close(table[FIGURES], wanted)
    for drop_short, pooled in [(False, [0.4 / 3, sigma / 3**0.5]), (True, [0.7, 0.1])]:
        row = gradcli.buckets(problem, "model", bucket_size=2, draw_size=1, drop_short=drop_short)
        assert_close(row.table[["mean", "sigma", "zero_buckets"]], [[*pooled, 1]])


def test_top_cuts_the_table_but_not_the_pool():
    problem = with_gradients(np.random.default_rng(0).normal(size=(12, 50)), [20, 30])
    whole = gradcli.buckets(problem, bucket_size=8, draw_size=2)
    top = gradcli.buckets(problem, bucket_size=8, draw_size=2, top=3)
    pd.testing.assert_frame_equal(top.table, whole.table.nlargest(3, "norm").reset_index(drop=True))
    assert top.summary == whole.summary


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_float32_holds_at_any_scale_and_under_a_large_mean(scale):
    rows = ((1000 + np.random.default_rng(0).normal(size=(2, 256))) * scale).astype(np.float32)
    table = gradcli.buckets(with_gradients(rows, dtype=torch.float32), draw_size=1).table
    assert_rows(table, by_loop(rows.astype(float), 1024), 1e-4)


def test_the_advised_bits_keep_their_promise():
    problem = with_gradients(np.tile(np.random.default_rng(0).laplace(size=4096), (2, 1)))
    bits = int(re.search(r"(\d+) bits", gradcli.buckets(problem, draw_size=1).summary[-1])[1])
    table = gradcli.quantize(problem, bits=[bits - 2, bits], scheme="qsgd-max", draw_size=1).table
    assert table["relative_variance"][0] > 0.1 > table["relative_variance"][1]


@pytest.mark.parametrize("command", [gradcli.buckets, gradcli.quantize])
def test_a_nonfinite_gradient_under_a_finite_loss_stops_or_is_skipped(command):
    inputs = torch.tensor([[1.0, 2], [0, 0], [3, 1], [2, 2]])
    model = nn.Linear(2, 1, bias=False)
    problem = gradcli.Problem(model, (inputs, torch.zeros(4)), lambda y, _: y[:, 0].abs().sqrt())
    with pytest.raises(gradcli.RunError, match="1 sample: 1"):
        command(problem, draw_size=1)
    assert "left out" in command(problem, draw_size=1, skip_nonfinite=True).notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "needs 1 draw, but 2 samples"), ({"draw_size": 1, "drop_short": True}, "no bucket")],
)
def test_refusals(options, message):
    with pytest.raises(gradcli.InputError, match=message):
        gradcli.buckets(with_gradients(np.ones((2, 3))), **options)
