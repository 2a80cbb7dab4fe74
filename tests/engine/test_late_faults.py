"""Models that look ordinary on the probe and the first batches, and then change."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradcli
from gradcli.engine import batches, layouts
from tests import oracle
from tests.analyses.given import drawn
from tests.models import Net, labelled

pytestmark = pytest.mark.usefixtures("float64")

COUNT = 11
LATE = [9, 10]  # beyond the probe, which takes samples 0, 4 and 8


def flagged(*shape):
    x = torch.randn(COUNT, *shape)
    first = x.view(COUNT, -1)[:, 0]
    first.copy_(-first.abs())
    first[LATE] *= -1
    return x


def ordered_at_first():
    x = torch.randn(COUNT, 5)
    x[:, 0] = torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 7.5, -1]) / 4
    return x


def routed():
    """Each sample has one chosen token, until the third batch of four has 1, 2 and 0."""
    x = torch.randn(COUNT, 2, 5)
    x[:, 0, 0], x[:, 1, 0] = 1, -1
    x[9, :, 0], x[10, :, 0] = 1, -1
    return x


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


def scripted_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x @ weight.t()).tanh()


def scripted_sorted_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    order = x[:, 0].argsort()
    return (x[order] @ weight.t())[order.argsort()]


def on_a_branch(function):
    def body(net, x):
        h = net.layer(x).tanh()
        if (x[:, 0] > 0).any():
            h = torch.where(x[:, :1] > 0, function(h, net.layer.weight), h)
        return net.head(h)

    return body


def sorted_by_tensor(net, x):
    order = x[:, 0].argsort()
    return net.head(net.layer(x[order]).tanh()[order.argsort()])


def sorted_by_list(net, x):
    keys = x[:, 0].tolist()
    order = sorted(range(len(x)), key=keys.__getitem__)
    rows = net.layer(torch.stack([x[i] for i in order])).tanh()
    return net.head(torch.stack([rows[order.index(i)] for i in range(len(x))]))


def sorted_by_comparison(net, x):
    order = sorted(range(len(x)), key=lambda i: x[i, 0])
    rows = net.layer(torch.stack([x[i] for i in order])).tanh()
    return net.head(torch.stack([rows[order.index(i)] for i in range(len(x))]))


def routing(net, x):
    tokens = x.flatten(0, 1)
    chosen = tokens[:, 0] > 0
    h = tokens.clone()
    h[chosen] = net.layer(tokens[chosen]).tanh()
    return net.head(h.view_as(x).mean(1))


def time_first_when_flagged(net, x):
    gate = (x[:, 0, :1] > 0).to(x.dtype)
    return net.head(x.mean(1) + gate * net.layer(x.transpose(0, 1).contiguous()).tanh().mean(0))


def transposed_when_flagged(net, x):
    """The same calls on either branch, with other arguments."""
    axis = int((x[:, 0, 0] > 0).any())
    h = net.layer(x.transpose(0, axis).contiguous()).tanh().transpose(0, axis)
    return net.head(h.mean(1))


CASES = {
    "custom_function": (lambda: on_a_branch(Scale.apply), lambda: flagged(5)),
    "torchscript": (lambda: on_a_branch(torch.jit.script(scripted_product)), lambda: flagged(5)),
    "sorted_by_tensor": (lambda: sorted_by_tensor, ordered_at_first),
    "sorted_by_list": (lambda: sorted_by_list, ordered_at_first),
    "sorted_by_comparison": (lambda: sorted_by_comparison, ordered_at_first),
    "sorted_in_torchscript": (
        lambda: (
            lambda net, x: net.head(torch.jit.script(scripted_sorted_product)(x, net.layer.weight))
        ),
        ordered_at_first,
    ),
    "routing": (lambda: routing, routed),
    "zero_gradient": (lambda: time_first_when_flagged, lambda: flagged(3, 5)),
    "transposed": (lambda: transposed_when_flagged, lambda: flagged(3, 5)),
}


@pytest.mark.parametrize("batch_size", [1, 4, 11])
@pytest.mark.parametrize("name", CASES)
def test_late_fault(name, batch_size, tmp_path):
    body, inputs = CASES[name]
    model = Net(body(), layer=nn.Linear(5, 5), head=nn.Linear(5, 3))
    data = labelled(inputs())
    problem = gradcli.Problem(model, data, batch_size=batch_size)
    oracle.assert_exact(problem, oracle.loop(model, data), tmp_path)
    looped = {key for key, path in oracle.paths(problem).items() if path != "rule"}
    assert looped <= ({"layer.weight"} if "script" in name or "custom" in name else set())
    assert looped or name != "custom_function"


@pytest.mark.parametrize("name", CASES)
def test_late_fault_among_pairs(name, tmp_path, monkeypatch):
    """A large model's probe has three samples and its batches two."""
    monkeypatch.setattr(batches, "_LARGEST_BATCH", (2, 2))
    body, inputs = CASES[name]
    model, data = Net(body(), layer=nn.Linear(5, 5), head=nn.Linear(5, 3)), labelled(inputs())
    oracle.assert_exact(gradcli.Problem(model, data), oracle.loop(model, data), tmp_path)


def test_pairs_on_a_branch_of_their_own_are_measured_once(monkeypatch):
    def body(net, x):
        return net.head(net.layer(x.flip(0)).flip(0) if len(x) == 2 else net.layer(x))

    monkeypatch.setattr(batches, "_LARGEST_BATCH", (2, 2))
    shuffled = Net(body, layer=nn.Linear(5, 5), head=nn.Linear(5, 3))
    plain = Net(
        lambda net, x: net.head(net.layer(x * 1 if len(x) == 2 else x)),
        layer=shuffled.layer,
        head=shuffled.head,
    )
    data = labelled(torch.randn(12, 5))
    expected = np.linalg.norm(oracle.joined(oracle.loop(plain, data)), axis=1)
    for model, measurements in (shuffled, 7), (plain, 2):
        with mock.patch.object(layouts, "measure", wraps=layouts.measure) as measure:
            norms = gradcli.sample_grads(gradcli.Problem(model, data)).table["grad_norm"]
        oracle.assert_close(norms, expected)
        assert measure.call_count == measurements


@pytest.mark.parametrize("memory_runs_out", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_late_fault_among_minibatches(name, memory_runs_out, tmp_path):
    body, inputs = CASES[name]
    forward = body()

    def limited(net, x):
        if memory_runs_out and len(x) > 5:
            raise torch.OutOfMemoryError("out of memory")
        return forward(net, x)

    model, data = Net(limited, layer=nn.Linear(5, 5), head=nn.Linear(5, 3)), labelled(inputs())
    draws = drawn(oracle.joined(oracle.loop(model, data)), 2)
    gradcli.variance(gradcli.Problem(model, data), draw_size=2, save=tmp_path / "m.npy")
    oracle.assert_close(np.load(tmp_path / "m.npy"), [draws.mean(0), draws.var(0, ddof=1)])


def test_interaction_that_begins_late_restarts_at_the_fixed_batch_size():
    def body(net, x):
        h = net.layer(x).tanh()
        return net.head(h + (x[:, :1] > 0) * h.mean(0))

    model = Net(body, layer=nn.Linear(5, 5), head=nn.Linear(5, 3))
    x, y = torch.randn(40, 5), torch.randint(3, (40,))
    x[:, 0] = torch.where(torch.arange(40) >= 33, 1, -1)
    losses = [
        F.cross_entropy(model(a), b, reduction="none") for a, b in zip(x.split(32), y.split(32))
    ]
    expected = oracle.stacked(oracle.flat_gradient(model, loss) for loss in torch.cat(losses))
    result = gradcli.sample_grads(gradcli.Problem(model, (x, y)))
    oracle.assert_close(
        result.table["grad_norm"], torch.tensor(oracle.joined(expected)).norm(dim=1)
    )
    assert "batch of 32" in result.notes[0]


@pytest.mark.parametrize("bias", [0, 1])
def test_padding_that_begins_late_and_leaks(bias, tmp_path):
    """With a zero bias the padding leaves the loss as it is, and changes only the gradient."""

    def collate(items):
        inputs, targets = zip(*items)
        return nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.stack(targets)

    def body(net, x):
        return net.head(net.layer(x).tanh().sum(1))

    model = Net(body, layer=nn.Linear(5, 5), head=nn.Linear(5, 3))
    nn.init.constant_(model.layer.bias, bias)
    data = labelled([torch.randn(2 if i in LATE else 4, 5) for i in range(COUNT)])
    problem = gradcli.Problem(model, data, collate=collate, batch_size=4)
    result = oracle.assert_exact(problem, oracle.loop(model, data), tmp_path)
    assert "one at a time" in result.notes[0]


def test_an_audit_catches_a_layout_that_no_trigger_sees(tmp_path, monkeypatch):
    def body(net, x):
        rank = (x[:, None, :1] > x[None, :, :1]).sum(1)
        moves = (rank[..., None] == torch.arange(len(x))).to(x.dtype)
        rows = net.layer((moves[:, 0, :, None] * x[:, None]).sum(0))
        return net.head((moves[:, 0, :, None] * rows.tanh()).sum(1))

    monkeypatch.undo()
    model = Net(body, layer=nn.Linear(5, 5), head=nn.Linear(5, 3))
    data = labelled(ordered_at_first())
    oracle.assert_exact(
        gradcli.Problem(model, data, batch_size=4), oracle.loop(model, data), tmp_path
    )
