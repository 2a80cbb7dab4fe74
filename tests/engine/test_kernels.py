"""The kernels that stand in for torch's, each against plain autograd."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

import gradcli
from gradcli.engine import kernels
from gradcli.engine.graph import walk
from tests import oracle
from tests.curvature import dense
from tests.engine.test_rules import drawn
from tests.models import Net, labelled

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True)
def swapped(monkeypatch):
    """Makes every size large enough, and collects the operations that a kernel answered."""
    monkeypatch.setattr(kernels, "LEAST", 1)
    monkeypatch.setattr(kernels, "WIDE", 2)
    answered, build = set(), kernels._Swap.__init__

    def spying(self, operation, kernel):
        def noted(*args, **kwargs):
            result = kernel(*args, **kwargs)
            if result is not None:
                answered.add(operation.__name__.split(".")[0])
            return result

        build(self, operation, noted)

    monkeypatch.setattr(kernels._Swap, "__init__", spying)
    return answered


def _pair(function, x):
    """The same graph twice, the second with the kernels."""
    plain, fast = function(x), function(x)
    kernels.hasten(walk(fast.grad_fn), len(x))
    return plain, fast


def _pulled(output, x, seed):
    return torch.autograd.grad(output, x, seed, retain_graph=True)[0]


@drawn
@given(st.data(), st.integers(1, 3), st.integers(1, 4))
def test_the_gradient_of_an_image(swapped, data, dims, channels):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=dims, max_size=dims))

    weight, stride, padding = torch.randn(32, channels, *each(1, 4)), each(1, 5), each(0, 4)
    x = torch.randn(2, channels, *each(4, 9), requires_grad=True)
    convolve = getattr(F, f"conv{dims}d")
    plain, fast = _pair(lambda x: convolve(x, weight, None, stride, padding), x)
    seed = torch.randn_like(plain)
    swapped.clear()
    oracle.assert_close(_pulled(fast, x, seed), _pulled(plain, x, seed))
    assert swapped == {"convolution_backward"}


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("stacks", itertools.permutations([0, 0, 2, 3], 3))
def test_a_kept_slope_serves_plain_and_stacked_passes_in_any_order(swapped, approximate, stacks):
    x = torch.randn(3, 2, requires_grad=True)
    plain, fast = _pair(lambda x: F.gelu(x, approximate=approximate), x)
    for stack in [0, 0, *stacks, 0]:
        seeds = torch.randn(max(1, stack), 3, 2)
        expected = torch.stack([_pulled(plain, x, seed) for seed in seeds])
        if stack:
            actual = torch.vmap(lambda seed: _pulled(fast, x, seed))(seeds)
        else:
            actual = _pulled(fast, x, seeds[0])[None]
        oracle.assert_close(actual, expected)
    assert swapped == {"gelu_backward"}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_ignored_rows_still_pass_on_a_weight_that_is_not_finite(value):
    weight, x = torch.randn(4, 3), torch.randn(2, 8, 4, requires_grad=True)
    weight[1, 2] = value
    plain, fast = _pair(lambda x: (x @ weight)[:, 0], x)
    seed = torch.randn_like(plain)
    torch.testing.assert_close(_pulled(fast, x, seed), _pulled(plain, x, seed), equal_nan=True)


def test_a_row_that_is_live_only_in_its_last_column(swapped):
    weight, x = torch.randn(4, 20), torch.randn(2, 8, 4, requires_grad=True)
    plain, fast = _pair(lambda x: x @ weight, x)
    seed = torch.zeros_like(plain)
    seed[0, 0], seed[1, 3, -1], seed[1, 5, -1] = 1, -1, torch.nan
    torch.testing.assert_close(_pulled(fast, x, seed), _pulled(plain, x, seed), equal_nan=True)
    assert swapped == {"mm"}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("layer", [lambda: nn.BatchNorm2d(2), lambda: nn.Conv2d(2, 16, 3)])
def test_gradients_keep_the_strides_that_torch_gives_them(swapped, layer, layout):
    x = torch.randn(3, 2, 5, 4).contiguous(memory_format=layout).requires_grad_()
    plain, fast = _pair(layer().eval(), x)
    seed = torch.randn(plain.shape[::-1]).permute(3, 2, 1, 0)
    torch.testing.assert_close(_pulled(fast, x, seed), _pulled(plain, x, seed), check_stride=True)
    assert swapped


def test_a_sparse_matrix_is_left_to_torch(tmp_path):
    matrix = torch.randn(20, 4).to_sparse()
    model = Net(lambda net, x: F.linear(net.layer(x), matrix), layer=nn.Linear(5, 4))
    data = labelled(torch.randn(7, 5))
    oracle.assert_exact(gradcli.Problem(model, data), oracle.loop(model, data), tmp_path)


def test_a_failing_pass_leaves_no_kernel_switched_on():
    x = torch.randn(3, 2, requires_grad=True)
    inputs = x * 1
    output = F.gelu(inputs)
    kernels.hasten(walk(output.grad_fn), 3)
    inputs.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        output.sum().backward()
    assert _get_current_dispatch_mode() is None


def _classifier():
    """Has a use for every kernel: the head reads only the first of nine tokens."""

    def forward(net, x):
        tokens = F.gelu(net.norm(net.stem(x))).flatten(2).mT
        return net.head(net.mix(tokens + tokens.mean(1, keepdim=True)).tanh()[:, 0])

    norm = nn.BatchNorm2d(8)
    for tensor in (norm.weight.data, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    layers = {"stem": nn.Conv2d(1, 8, 3, 2, 1), "mix": nn.Linear(8, 3)}
    model = Net(forward, norm=norm, head=nn.Linear(3, 9, bias=False), **layers)
    return model.eval(), labelled(torch.randn(7, 1, 5, 5))


def test_gradients_of_a_whole_model(swapped, tmp_path):
    model, data = _classifier()
    problem = gradcli.Problem(model, data, batch_size=4)
    assert not oracle.assert_exact(problem, oracle.loop(model, data), tmp_path).notes
    assert {"mm", "native_batch_norm_backward"} <= swapped


@pytest.mark.parametrize(("kind", "matrix"), [("ggn", dense.ggn), ("hessian", dense.hessian)])
def test_curvature_of_a_whole_model(swapped, kind, matrix, tmp_path):
    model, data = _classifier()
    problem, expected = gradcli.Problem(model, data, batch_size=4), matrix(model, data)
    gradcli.hessian_diag(problem, kind=kind, method="exact", save=tmp_path / "d.npy")
    oracle.assert_close(np.load(tmp_path / "d.npy"), expected.diagonal(), 1e-7)
    top = gradcli.spectrum(problem, top=1, kind=kind).table["eigenvalue"][0]
    assert top == pytest.approx(max(torch.linalg.eigvalsh(expected).tolist(), key=abs), rel=1e-3)
    assert "gelu_backward" in swapped


@pytest.mark.parametrize("batch_size", [1, 7])
def test_jacobians_of_a_whole_model(swapped, batch_size, tmp_path):
    model, data = _classifier()
    gradcli.jacobian(gradcli.Problem(model, data, batch_size=batch_size), save=tmp_path / "j.npy")
    expected = torch.stack([dense.input_jacobian(model, x) for x, _ in data])
    oracle.assert_close(np.load(tmp_path / "j.npy"), expected)
    assert "mm" in swapped


def test_an_ignored_row_that_is_not_finite_spoils_the_gradient_as_in_autograd():
    model = Net(lambda net, x: net.layer(x)[:, 0], layer=nn.Linear(4, 3))
    x = torch.randn(9, 8, 4)
    x[7, 5, 1] = torch.inf
    data = labelled(x)
    expected = np.linalg.norm(oracle.joined(oracle.loop(model, data)), axis=1)
    table = gradcli.sample_grads(gradcli.Problem(model, data)).table
    assert np.isnan(expected[7])
    oracle.assert_close(table["grad_norm"], expected)
