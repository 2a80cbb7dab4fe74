"""Images are kept channels-last only where the model cannot tell."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import gradcli
from gradcli.engine import channels
from gradcli.engine.rules import RULES
from gradcli.engine.verify import _SKETCH
from tests import oracle

pytestmark = pytest.mark.usefixtures("float64")


class Between(nn.Module):
    views = True

    def __init__(self, step, width=16):
        super().__init__()
        self.step, self.first = step, nn.Conv2d(2, width, 3, padding=1)
        self.second = nn.Conv2d(width, 64, 3, padding=1)
        self.third, self.last = nn.Conv2d(64, 16, 3, stride=3), nn.Linear(64, 3)

    def forward(self, x):
        x = self.third(self.second(self.step(self.first(x))).relu_())
        return self.last(x.view(x.size(0), -1) if self.views else x.flatten(1))


def _check(model, tmp_path, monkeypatch, last_scale=1):
    """Asserts exact results, and says whether the last convolution ran channels-last."""
    images = torch.randn(7, 2, 6, 6)
    images[-1] *= last_scale
    data, layouts = TensorDataset(images, torch.arange(7) % 3), []
    rule = RULES["ConvolutionBackward0"]

    def spy(call):
        layouts.append(channels.is_channels_last(call.saved("input")))
        return rule(call)

    monkeypatch.setitem(RULES, "ConvolutionBackward0", spy)
    problem = gradcli.Problem(model.eval(), data, batch_size=4)
    assert not oracle.assert_exact(problem, oracle.loop(model, data), tmp_path).notes
    return layouts[-1]


def _through_a_view(x):
    x.view(len(x), -1).clamp_(max=30)  # changes only the last sample, which the probe leaves out
    return x


def _under_a_view(x):
    view = x.flatten(2)
    x.mul_(2)
    return view.reshape(x.shape)


def _through_data(x):
    x.data.clamp_(max=30)
    return x


def _detached(x):
    y = x * 2
    y.detach_()
    return x + y


def _hooked(x):
    same = x.double()
    same.register_hook(lambda grad: grad * 3)
    return x + same


def _inferred(x):
    with torch.inference_mode():
        largest = x.amax((1, 2, 3), keepdim=True)
    return x / largest.clone()


class _Strided(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view(-1).view(x.shape) * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


SENSITIVE = {
    "write_through_a_view": _through_a_view,
    "write_under_a_view": _under_a_view,
    "write_through_data": _through_data,
    "asks_for_the_layout": lambda x: x if x.is_contiguous() else -x,
    "detached_in_place": _detached,
    "inference_mode": _inferred,
    "vmap": lambda x: torch.vmap(lambda v: F.conv2d(v[None], torch.ones(16, 16, 1, 1))[0])(x),
    "custom_function": _Strided.apply,
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_a_model_that_could_tell_keeps_its_layout(name, tmp_path, monkeypatch):
    assert not _check(Between(SENSITIVE[name]), tmp_path, monkeypatch, last_scale=100)


def test_strides_of_a_model_that_is_channels_last_itself(tmp_path, monkeypatch):
    model = Between(lambda x: x.as_strided(x.shape, (576, 36, 6, 1)))
    model.views = False
    _check(model.to(memory_format=torch.channels_last), tmp_path, monkeypatch)


def test_a_hook_on_an_alias_sees_every_path():
    model, data = Between(_hooked), TensorDataset(torch.randn(5, 2, 6, 6), torch.arange(5) % 3)
    norms = np.linalg.norm(oracle.joined(oracle.loop(model, data)), axis=1)
    oracle.assert_close(
        gradcli.sample_grads(gradcli.Problem(model, data)).table["grad_norm"], norms
    )


@pytest.mark.parametrize("width", [2, 4, 7, 12, 16, 20])
def test_a_strided_shortcut_in_float32(width, tmp_path):
    """On few channels, oneDNN's channels-last kernel for it is wrong, aborts or hangs."""
    layers = nn.Conv2d(3, width, 3), nn.Tanh(), nn.Conv2d(width, 32, 1, 2), nn.Flatten()
    model, images = nn.Sequential(*layers, nn.Linear(1568, 3)), torch.randn(5, 3, 16, 16)
    data = TensorDataset(images, torch.arange(5) % 3)
    problem = gradcli.Problem(model, data, dtype="float32")
    assert not oracle.assert_exact(problem, oracle.loop(model, data), tmp_path, 1e-4).notes


def test_biases_on_large_images_stay_on_the_rules():
    """Autograd's own float32 sums over so many pixels are off by a thousandth."""
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2)).eval()
    data = TensorDataset(torch.rand(3, 3, 224, 224), torch.zeros(3, dtype=torch.long))
    expected = torch.stack([grads.norm(dim=1) for grads in oracle.loop(model, data).values()], 1)
    result = gradcli.sample_grads(gradcli.Problem(model, data, dtype="float32"), by="param")
    assert not result.notes
    np.testing.assert_allclose(result.table["grad_norm"], expected.flatten(), rtol=1e-4)


def _norm():
    norm = nn.BatchNorm2d(16)
    for tensor in (norm.weight.data, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    return norm


class _Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


INDIFFERENT = [
    *(_norm, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, nn.ELU, nn.Dropout, nn.Dropout2d),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    lambda: nn.AdaptiveAvgPool2d(6),
    lambda: nn.Conv2d(16, 16, 3, padding=1, groups=16, padding_mode="reflect"),
    lambda: nn.Conv2d(16, 16, 1),
    lambda: _Call(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid() + x),
    lambda: _Call(lambda x: F.pad(x, (1, -1, 0, 0), "replicate")),
]


@pytest.mark.parametrize("seed", range(len(INDIFFERENT)))
def test_chains_of_ordinary_layers_run_channels_last(seed, tmp_path, monkeypatch):
    layers = [INDIFFERENT[seed], *random.Random(seed).choices(INDIFFERENT, k=2)]
    assert _check(Between(nn.Sequential(*(layer() for layer in layers))), tmp_path, monkeypatch)


def test_a_wide_rule_with_one_wrong_entry_fails_the_sketched_check(tmp_path, monkeypatch):
    rule = RULES["ConvolutionBackward0"]

    def faulty(call):
        form = rule(call)
        if call.slot != 1 or form.shape[1] < 32 * _SKETCH:
            return form
        outer = form.make(form.samples)
        right = outer.right.clone()
        right[0, 0, 5] += 1e-3
        return type(outer)(outer.left, right)

    monkeypatch.setitem(RULES, "ConvolutionBackward0", faulty)
    model, data = Between(torch.tanh), TensorDataset(torch.randn(7, 2, 6, 6), torch.arange(7) % 3)
    problem = gradcli.Problem(model, data)
    oracle.assert_exact(problem, oracle.loop(model, data), tmp_path)
    assert [name for name, path in oracle.paths(problem).items() if path == "loop"] == [
        "third.weight"
    ]
