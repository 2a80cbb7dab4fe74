"""Seeded property tests: each rule, over drawn layer options and shapes."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import gradcli
from gradcli.engine import chunks
from tests import oracle
from tests.models import Net

pytestmark = pytest.mark.usefixtures("float64")
drawn = settings(
    max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
sizes = st.integers(1, 4)


def squared_error(output, target):
    return (output.flatten(1).sin() - target[:, None]).square().mean(1)


def assert_on_rules(data, model, shape, vocabulary=None):
    """Exact and on rules, at a drawn batch size and also when everything is cut into chunks."""
    torch.manual_seed(data.draw(st.integers(0, 99)))
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.2, 1)
    inputs = torch.randint(vocabulary, (7, *shape)) if vocabulary else torch.randn(7, *shape)
    samples = list(zip(inputs, torch.randn(7)))
    expected = oracle.loop(model.eval(), samples, lambda *pair: squared_error(*pair).sum())
    problem = gradcli.Problem(
        model, samples, squared_error, batch_size=data.draw(st.integers(1, 7))
    )
    budgets = data.draw(st.sampled_from([chunks.BUDGETS, dict.fromkeys(chunks.BUDGETS, 40)]))
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(chunks, "BUDGETS", budgets):
        oracle.assert_exact(problem, expected, Path(folder))
    assert set(oracle.paths(problem).values()) == {"rule"}


@drawn
@given(
    st.data(),
    st.lists(sizes, max_size=3),
    st.integers(1, 12),
    st.integers(1, 12),
    st.booleans(),
    st.booleans(),
)
def test_linear(data, leading, inputs, outputs, bias, time_first):
    axis = int(time_first and bool(leading))
    layer = nn.Linear(inputs, outputs, bias)
    model = Net(lambda net, x: net.layer(x.transpose(0, axis)).transpose(0, axis), layer=layer)
    assert_on_rules(data, model, (*leading, inputs))


@drawn
@given(
    st.data(),
    st.sampled_from(["bmm", "baddbmm", "addmm", "left", "mv", "addmv"]),
    sizes,
    sizes,
    sizes,
)
def test_products(data, product, rows, inputs, outputs):
    bodies = {
        "bmm": lambda net, x: torch.bmm(x.transpose(0, 1), net.stack).transpose(0, 1),
        "baddbmm": lambda net, x: torch.baddbmm(
            net.bias, x.transpose(0, 1), net.stack, beta=2, alpha=-3
        ).transpose(0, 1),
        "addmm": lambda net, x: torch.addmm(net.bias, x[:, 0], net.stack[-1], beta=0.5, alpha=2),
        "left": lambda net, x: (net.stack[0].T @ x[:, 0].T).T,
        "mv": lambda net, x: x @ net.vector,
        "addmv": lambda net, x: torch.addmv(net.bias[:1], x[:, 0], net.vector, alpha=3)[:, None],
    }
    parts = {"stack": torch.empty(rows, inputs, outputs), "bias": torch.empty(outputs)}
    assert_on_rules(data, Net(bodies[product], vector=torch.empty(inputs), **parts), (rows, inputs))


@settings(drawn, max_examples=80)
@given(st.data(), st.integers(1, 3), st.integers(1, 2), st.booleans(), st.booleans(), st.booleans())
def test_convolution(data, dims, groups, transposed, bias, channels_last):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    inputs, outputs = groups * data.draw(sizes), groups * data.draw(st.integers(1, 8))
    kernel, stride, dilation, padding = (
        per_axis(1, 3),
        per_axis(1, 2),
        per_axis(1, 2),
        per_axis(0, 2),
    )
    options = {"stride": stride, "dilation": dilation, "groups": groups, "bias": bias}
    if transposed:
        extra = tuple(data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation))
        layer = getattr(nn, f"ConvTranspose{dims}d")(
            inputs, outputs, kernel, padding=padding, output_padding=extra, **options
        )
    else:
        if set(stride) == {1}:
            padding = data.draw(st.sampled_from([padding, "same", "valid"]))
        mode = data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
        layer = getattr(nn, f"Conv{dims}d")(
            inputs, outputs, kernel, padding=padding, padding_mode=mode, **options
        )

    def body(net, x):
        return net.layer(x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x)

    assert_on_rules(data, Net(body, layer=layer), (inputs, *per_axis(5, 6)))


@drawn
@given(
    st.data(),
    st.lists(sizes, min_size=1, max_size=2),
    sizes,
    st.sampled_from([None, 0, -1]),
    st.booleans(),
    st.booleans(),
)
def test_embedding(data, shape, width, padding, sparse, tied):
    def body(net, x):
        return net.table(x).tanh() @ net.table.weight.T if tied else net.table(x)

    table = nn.Embedding(9, width, padding, sparse=sparse and not tied)
    assert_on_rules(data, Net(body, table=table), shape, vocabulary=9)


@drawn
@given(st.data(), sizes, sizes, st.sampled_from(["sum", "mean"]), st.sampled_from([None, 0, -1]))
def test_embedding_bag(data, length, width, mode, padding):
    assert_on_rules(data, nn.EmbeddingBag(9, width, mode=mode, padding_idx=padding), (length,), 9)


@settings(drawn, max_examples=40)
@given(
    st.data(),
    st.sampled_from(["layer", "rms", "group", "batch", "instance"]),
    sizes,
    st.lists(st.integers(2, 4), min_size=1, max_size=3),
)
def test_norms(data, norm, groups, space):
    shape = (groups * data.draw(st.integers(1, 2)), *space)
    trailing = shape[data.draw(st.integers(0, len(space))) :]
    layer = {
        "layer": lambda: nn.LayerNorm(trailing, bias=data.draw(st.booleans())),
        "rms": lambda: nn.RMSNorm(trailing),
        "group": lambda: nn.GroupNorm(groups, shape[0]),
        "batch": lambda: getattr(nn, f"BatchNorm{len(space)}d")(shape[0]),
        "instance": lambda: getattr(nn, f"InstanceNorm{len(space)}d")(
            shape[0], affine=True, track_running_stats=data.draw(st.booleans())
        ),
    }[norm]()
    assert_on_rules(data, layer, shape)


@drawn
@given(st.data(), st.integers(2, 3), st.integers(1, 3), st.integers(0, 1), st.booleans())
def test_max_pooling_breaks_ties_as_torch_does(data, kernel, stride, padding, ceil_mode):
    def body(net, x):
        h = net.layer(x)
        tied = (h - h.detach()) + h.detach().round()
        return nn.functional.max_pool2d(tied, kernel, stride, padding, ceil_mode=ceil_mode)

    assert_on_rules(data, Net(body, layer=nn.Conv2d(2, 19, 1)), (2, 5, 6))


OPERATIONS = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum),
    lambda a, b: torch.sub(a, b, alpha=3),
    lambda a, b: (a.abs() + 1) ** b,
    lambda a, b: torch.addcmul(a, a, b, value=2),
    lambda a, b: torch.lerp(a, b, b.sigmoid()),
    lambda a, b: torch.where(a > b, a, 2 * b),
]


@settings(drawn, max_examples=50)
@given(
    st.data(), st.sampled_from(OPERATIONS), st.lists(sizes, min_size=1, max_size=3), st.booleans()
)
def test_elementwise(data, operation, shape, weight_first):
    kept = [1, *shape][data.draw(st.integers(0, len(shape) + 1)) :]
    weight = torch.empty([data.draw(st.sampled_from([1, size])) for size in kept])

    def body(net, x):
        return operation(net.weight, x + 4) if weight_first else operation(x, net.weight)

    model = Net(lambda net, x: body(net, x) + net.weight * x, weight=weight)
    assert_on_rules(data, model, shape)


@drawn
@given(
    st.data(),
    st.sampled_from([nn.RNN, nn.GRU, nn.LSTM]),
    sizes,
    st.integers(1, 2),
    st.booleans(),
    st.booleans(),
)
def test_recurrent(data, kind, steps, layers, bidirectional, packed):
    def body(net, x):
        if not packed:
            return net.layer(x.transpose(0, 1))[0].transpose(0, 1)
        lengths = 1 + (x[:, 1:, 0] > 0).sum(1)
        sequences = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(net.layer(sequences)[0], True, total_length=steps)[
            0
        ]

    layer = kind(3, 2, layers, bidirectional=bidirectional)
    assert_on_rules(data, Net(body, layer=layer), (steps, 3))
