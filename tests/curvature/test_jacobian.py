import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import gradcli
from gradcli.curvature.narrowing import Narrowing
from tests import oracle
from tests.curvature import dense
from tests.curvature.test_diagonal import Once
from tests.engine import hazards, test_transformers
from tests.models import Net, labelled

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def saved(tmp_path):
    def compute(problem, *args, **options):
        result = gradcli.jacobian(problem, *args, save=tmp_path / "j.safetensors", **options)
        return load_file(tmp_path / "j.safetensors"), result

    return compute


def stacked(model, data):
    return torch.stack([dense.input_jacobian(model, x) for x, _ in data])


@pytest.mark.parametrize("operation", [torch.sin, Once.apply, lambda h: h + Once.apply(h)])
def test_more_outputs_than_inputs_and_of_any_shape(operation, saved):
    model = Net(lambda net, x: operation(net.a(x)).view(-1, 3, 4), a=nn.Linear(2, 12))
    data = labelled(torch.randn(7, 2))
    tensors, result = saved(gradcli.Problem(model.requires_grad_(False), data, batch_size=4))
    oracle.assert_close(tensors["input"], stacked(model, data).view(7, 3, 4, 2))
    assert result.table["rank"].tolist() == [2] * 7


def test_a_last_layer_with_more_outputs_than_inputs(saved):
    model = nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 8))
    data = labelled(torch.randn(5, 6))
    oracle.assert_close(saved(gradcli.Problem(model, data))[0]["input"], stacked(model, data))


def test_several_inputs_one_of_them_unused(saved):
    model = Net(lambda net, x, idle, n: net.a(x * n[:, None]).tanh(), a=nn.Linear(2, 3))
    data = labelled([(torch.randn(2), torch.randn(2, 2), torch.tensor(i)) for i in range(5)])
    tensors, _ = saved(gradcli.Problem(model, data))
    oracle.assert_close(tensors["input.0"], stacked(model, data)[..., :2])
    assert tensors["input.1"].shape == (5, 3, 2, 2) and not tensors["input.1"].any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rank_of_a_bottleneck(dtype):
    model = nn.Sequential(nn.Linear(9, 2), nn.Tanh(), nn.Linear(2, 6))
    table = gradcli.jacobian(gradcli.Problem(model, labelled(torch.randn(5, 9)), dtype=dtype)).table
    assert table["rank"].tolist() == [2] * 5


def test_by_feature_for_chosen_outputs():
    model, data = hazards.model("mlp"), hazards.data("mlp")
    problem = gradcli.Problem(model, data, batch_size=4)
    problem.samples.features = list("abcde")
    expected = stacked(model, data)[:, [2, 0]]
    table = gradcli.jacobian(problem, by="feature", outputs=[2, 0]).table
    assert table["output"].tolist() == [2] * 5 + [0] * 5
    assert table["feature"].tolist() == list("abcde") * 2
    oracle.assert_close(table["mean"], expected.mean(0).flatten())
    oracle.assert_close(table["mean_abs"], expected.abs().mean(0).flatten())


def test_by_param():
    model, data = hazards.model("mlp"), hazards.data("mlp")
    table = gradcli.jacobian(gradcli.Problem(model, data), by="param").table
    blocks = [
        dense.weight_jacobian(model, model(x[None])).split([35, 7, 21, 3], 1) for x, _ in data
    ]
    oracle.assert_close(
        table["frobenius_norm"], [part.norm() for block in blocks for part in block]
    )
    assert table["name"][:4].tolist() == [name for name, _ in model.named_parameters()]


def test_a_module_whose_output_is_time_first(saved):
    model, data = hazards.model("time_first_4"), hazards.data("time_first_4")
    tensors, _ = saved(gradcli.Problem(model, data, batch_size=4), "step")
    for matrix, (x, _) in zip(tensors["step"], data):
        expected = torch.autograd.functional.jacobian(
            lambda h: model.head(h.tanh().mean(0)), model.step(x)
        )
        oracle.assert_close(matrix.reshape(expected.shape), expected)


def test_samples_that_interact(saved):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()).train()
    x = torch.randn(6, 4)
    whole = torch.autograd.functional.jacobian(model, x)
    tensors, _ = saved(gradcli.Problem(model, labelled(x), mode="train"))
    oracle.assert_close(tensors["input"], whole.diagonal(dim1=0, dim2=2).movedim(-1, 0))


def test_a_language_model_by_its_embedding(saved):
    model = test_transformers.built("gpt2")
    data = [
        {"input_ids": ids, "labels": ids} for ids in (torch.randint(1, 50, (n,)) for n in (5, 3, 4))
    ]
    problem = gradcli.Problem(model, data, "causal_lm", collate=test_transformers.padder("right"))
    tensors, result = saved(problem, outputs=[7, -1])
    assert "transformer.wte" in result.notes[-1]
    for matrix, item in zip(tensors["transformer.wte"], data):
        embedded = model.transformer.wte(item["input_ids"])
        expected = torch.autograd.functional.jacobian(
            lambda h: model(inputs_embeds=h[None]).logits.flatten()[[7, -1]], embedded
        )
        oracle.assert_close(matrix, np.pad(expected, ((0, 0), (0, 5 - len(embedded)), (0, 0))))


def test_refusals():
    wide = Net(lambda net, x: x.repeat(1, 2) * net.scale, scale=torch.ones(()))
    problem = gradcli.Problem(wide, labelled(torch.randn(2, 30_000)))
    with pytest.raises(gradcli.InputError, match=r"60,000 × 30,000.*--outputs"):
        gradcli.jacobian(problem)
    with pytest.raises(gradcli.InputError, match="0 to 59999"):
        gradcli.jacobian(problem, outputs=[60_000])
    with pytest.raises(gradcli.InputError, match="Did you mean 'input'"):
        gradcli.jacobian(problem, "inputs")


def _hooked(net, x):
    x.register_hook(lambda grad: grad * torch.linspace(0, 1, 40).view(4, 10))
    return net.rest(net.first(x.flatten(1)))


def _hooked_node(net, x):
    hidden = net.first(x.flatten(1))
    hidden.grad_fn.register_prehook(lambda grads: (grads[0].clamp(-0.05, 0.05),))
    return net.rest(hidden)


FIRST_LAYERS = {
    "alone": (True, lambda net, x: net.rest(net.first(x.flatten(1)))),
    "no_bias": (True, lambda net, x: net.rest(x.flatten(1) @ net.first.weight.T)),
    "low_rank": (True, lambda net, x: net.rest(x.flatten(1) @ (net.down @ net.up))),
    "scaled": (
        True,
        lambda net, x: net.rest(net.first.bias.addmm(x.flatten(1), net.first.weight.T, alpha=-3)),
    ),
    "skipped": (False, lambda net, x: net.rest(net.first(x.flatten(1))) + x[:, 0, :6]),
    "after_a_function": (False, lambda net, x: net.rest(net.first(x.flatten(1).sin()))),
    "hooked": (False, _hooked),
    "hooked_node": (False, _hooked_node),
    "sparse": (False, lambda net, x: net.rest(x.flatten(1) @ net.first.weight.T.data.to_sparse())),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_singular_values_through_a_first_layer(name, dtype, monkeypatch):
    narrows, forward = FIRST_LAYERS[name]
    rest = nn.Sequential(nn.Tanh(), nn.Linear(34, 6))
    factors = {"down": torch.randn(40, 3) / 6, "up": torch.randn(3, 34) / 2}
    model = Net(forward, first=nn.Linear(40, 34), rest=rest, **factors)
    data, calls, columns = labelled(torch.randn(100, 4, 10)), [], Narrowing.columns
    monkeypatch.setattr(Narrowing, "columns", lambda *args: calls.append(1) or columns(*args))
    table = gradcli.jacobian(gradcli.Problem(model, data, dtype=dtype, batch_size=33)).table
    values, tolerance = torch.linalg.svdvals(stacked(model, data)), 10 ** (-5 - 4 * ("64" in dtype))
    oracle.assert_close(table["frobenius_norm"], values.norm(dim=1), tolerance)
    oracle.assert_close(table["spectral_norm"], values[:, 0], tolerance)
    assert set(table["rank"]) == {3 if name == "low_rank" else 6}
    assert bool(calls) == narrows
