"""A deliberately broken model for each finding."""

import copy
import re
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradcli
from tests.models import Net

COLUMNS = ["severity", "check", "where", "value", "advice"]


def mlp(*widths, act=nn.ReLU):
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def points(count=64, width=6):
    return torch.randn(count, width), torch.randint(3, (count,))


def findings(model, data, loss="cross_entropy", **options):
    return gradcli.doctor(gradcli.Problem(model, data, loss), **options).table


def only(table, check):
    (row,) = table[table["check"] == check].itertuples()
    return row


def serious(table):
    return table[table["severity"] != "hint"][["check", "where"]].values.tolist()


def layer_grads(model, x, y):
    twin = copy.deepcopy(model).double()
    F.cross_entropy(twin(x.double()), y).backward()
    return {
        name: (torch.cat([m.weight.grad.flatten(), m.bias.grad]), m)
        for name, m in twin.named_modules()
        if isinstance(m, nn.Linear)
    }


def test_a_clean_bill_keeps_the_header():
    result = gradcli.doctor(gradcli.Problem(nn.Linear(6, 3), (points()[0] / 100, points()[1] * 0)))
    assert list(result.table.columns) == COLUMNS and result.table.empty
    assert "clean bill" in result.summary[0] and result.analysis == "doctor"


def test_nan_inputs_name_their_samples():
    x, y = points()
    x[5, 0], x[40, 2] = torch.nan, torch.inf
    table = findings(mlp(6, 8, 3), (x, y))
    assert serious(table) == [["nonfinite", "samples 5, 40; layer 0"]]
    assert only(table, "nonfinite")[1::3] == ("error", 2)


def test_a_root_of_zero_has_a_finite_loss():
    x, y = points()
    x[7] = 0
    model = Net(
        lambda m, x: m.head(m.mid(m.first(x)).square().sqrt()),
        head=nn.Linear(4, 3),
        mid=nn.Linear(4, 4, bias=False),
        first=nn.Linear(6, 4, bias=False),
    )
    row = only(findings(model, (x, y)), "nonfinite")
    assert (
        row.where == "sample 7; layer mid" and "Sqrt" in row.advice and "mid, first" in row.advice
    )


def test_a_log_of_a_negative_is_placed_between_layers():
    x, y = torch.rand(32, 6) + 1, points(32)[1]
    x[3] *= -1
    model = Net(lambda m, x: m.b(m.a(x).log()), b=nn.Linear(6, 3), a=nn.Linear(6, 6, bias=False))
    nn.init.eye_(model.a.weight)
    row = only(findings(model, (x, y)), "nonfinite")
    assert row.where == "sample 3; layer b" and "just before b" in row.advice


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_nan_weights_are_a_finding_not_a_crash(mode):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 3))
    model[2].weight.data[0, 0] = torch.nan
    table = findings(model, points(12), mode=mode)
    row = only(table, "nonfinite")
    assert len(table) == 1 and row.where.endswith("; layer 2") and row.value == 12
    assert "2.weight" in row.advice


def test_the_input_that_spoils_a_batch_is_named_alone():
    x, y = points()
    x[9, 1] = torch.nan
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    row = only(findings(model, (x, y), mode="train"), "nonfinite")
    assert row.where == "sample 9; layer 0" and "32 samples" in row.advice


def test_a_nan_target():
    x, y = torch.randn(20, 6), torch.randn(20)
    y[4] = torch.nan
    assert serious(findings(mlp(6, 8, 1), (x, y), "mse")) == [["nonfinite", "sample 4"]]


def test_a_loss_that_refuses_nan():
    x, y = points(20)
    x[0, 0] = x[11, 0] = torch.nan
    table = findings(nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()), (x, y % 2), nn.BCELoss())
    assert serious(table) == [["nonfinite", "samples 0, 11; layer 0"]]


def by_hand(z):
    return z.exp() / z.exp().sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        (lambda z: z.softmax(1), "cross_entropy"),
        (lambda z: (z.softmax(1), z), "cross_entropy"),
        (lambda z: z.softmax(1), "nll"),
        (lambda z: z.softmax(1).log_softmax(1), "nll"),
        (lambda z: z.softmax(1), lambda out, y: F.cross_entropy(out, y) * 2),
        (by_hand, nn.CrossEntropyLoss()),
        (torch.sigmoid, "cross_entropy"),
        (lambda z: z[:, :1].sigmoid().squeeze(1), "bce"),
    ],
)
def test_softmax_twice(last, loss):
    x, y = points()
    model = Net(lambda m, x: last(m.net(x)), net=mlp(6, 8, 3))
    table = findings(model, (x, y % 2), loss)
    assert serious(table) == [["softmax_twice", "the model's output"]]
    assert table["severity"][0] == "error"


def test_softmax_twice_in_a_language_model():
    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11), nn.Softmax(-1))
    tokens = torch.randint(11, (8, 5))
    assert only(findings(model, (tokens, tokens), "causal_lm"), "softmax_twice")


def test_unreached():
    model = Net(
        lambda m, x: m.head(m.cut(x).detach()),
        cut=nn.Linear(6, 4),
        head=nn.Linear(4, 3),
        pooler=nn.Linear(2, 2),
    )
    table = findings(model, points())
    assert serious(table) == [
        ["unreached", "cut.weight, cut.bias"],
        ["unreached", "pooler.weight, pooler.bias"],
    ]
    assert table["value"][:2].tolist() == [28, 6] and "is harmless for" in table["advice"][1]


def test_a_loss_that_reaches_nothing():
    model = Net(lambda m, x: m.fc(x).detach(), fc=nn.Linear(6, 3))
    assert serious(findings(model, points())) == [["unreached", "fc.weight, fc.bias"]]


def test_a_weight_that_is_multiplied_by_zero():
    model = Net(lambda m, x: m.fc(x + 0 * m.shift), fc=nn.Linear(6, 3), shift=torch.ones(6))
    assert serious(findings(model, points())) == [["unreached", "shift"]]


def test_dead_units_are_counted_as_a_loop_counts_them():
    model, (x, y) = mlp(6, 50, 50, 3), points()
    model[2].bias.data[2:] = -100
    model[2].bias.data[:2] = 1
    share = (model[:4](x) == 0).all(0).double().mean().item()
    table = findings(model, (x, y))
    assert serious(table) == [["dead_units", "2"]]
    assert only(table, "dead_units").value == pytest.approx(share) == 0.96


def test_dead_channels_and_dead_bare_columns():
    conv = nn.Sequential(nn.Conv1d(1, 20, 3), nn.ReLU(), nn.Flatten(), nn.Linear(80, 3))
    conv[0].bias.data[1:] = -100
    x, y = points()
    assert serious(findings(conv, (x[:, None], y))) == [["dead_units", "0"]]
    bare = Net(lambda m, x: (x @ m.w).relu() @ m.v, w=-torch.rand(6, 20), v=torch.randn(20, 3))
    bare.w.data[:, 0] = 1
    assert serious(findings(bare, (x.abs(), y))) == [["dead_units", "w"]]


def test_a_network_of_zeros_never_wakes():
    model = mlp(6, 8, 8, 3)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert serious(findings(model, points())) == [["dead_units", "0"], ["dead_units", "2"]]


def test_dead_units_are_found_behind_a_zero_head_too():
    model = mlp(6, 40, 8, 3, act=nn.ReLU)
    model[0].bias.data[1:] = -100
    model[2].bias.data.fill_(1)
    nn.init.zeros_(model[4].weight)
    problem = gradcli.Problem(model, points())
    problem.disposable = True
    assert serious(gradcli.doctor(problem).table) == [["dead_units", "0"]]
    assert not model[4].weight.any()


def test_input_scale_names_the_feature():
    x, y = points()
    x[:, 4] *= 200
    row = only(findings(mlp(6, 8, 3), (x, y), batch_size=10), "input_scale")
    assert (row.severity, row.where) == ("warning", "input[4]")
    assert row.value == pytest.approx(x[:, 4].double().std().item())


def test_input_scale_of_raw_pixels_and_of_a_late_input():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 3))
    y = points()[1]
    assert only(findings(model, (255 * torch.rand(64, 1, 4, 4), y)), "input_scale").where == "input"
    late = Net(
        lambda m, a, b: m.head(torch.cat([m.fc(a), b], 1)), fc=nn.Linear(6, 2), head=nn.Linear(3, 3)
    )
    data = [((a, 500 * torch.randn(1)), label) for a, label in zip(*points())]
    assert only(findings(late, data), "input_scale").where == "input.1"


@pytest.mark.parametrize(("depth", "severity"), [(6, "hint"), (12, "warning")])
def test_vanishing_follows_the_order_of_calls(depth, severity):
    def body(m, x):
        for layer in reversed(m.stack):
            x = layer(x).sigmoid()
        return m.head(x)

    stack = nn.ModuleList(nn.Linear(16, 16) for _ in range(depth))
    model, (x, y) = Net(body, head=nn.Linear(16, 3), stack=stack), points(width=16)
    rms = {
        name: grad.square().mean().sqrt() for name, (grad, _) in layer_grads(model, x, y).items()
    }
    row = only(findings(model, (x, y)), "vanishing")
    assert (row.severity, row.where) == (severity, f"stack.{depth - 1}")
    assert row.value == pytest.approx(float(rms[row.where] / rms["head"]), rel=1e-3)


def test_underflow_is_vanishing_not_death():
    table = findings(mlp(6, *[8] * 70, 3, act=nn.Sigmoid), points(16))
    assert [check for check, _ in serious(table)] == ["vanishing"]


def test_exploding_is_a_hint():
    model, (x, y) = mlp(6, *[32] * 8, 3), points()
    for layer in model[::2]:
        nn.init.normal_(layer.weight)
    ratios = {
        name: float(grad.norm() / torch.cat([m.weight.flatten(), m.bias]).detach().norm())
        for name, (grad, m) in layer_grads(model, x, y).items()
    }
    row = only(findings(model, (x, y)), "exploding")
    assert (row.severity, row.where) == ("hint", max(ratios, key=ratios.get))
    assert row.value == pytest.approx(max(ratios.values()), rel=1e-3)


def test_suspect_labels_of_a_regression():
    model, x = nn.Linear(6, 1), torch.randn(50, 6)
    y = model(x).detach()
    y[[31, 8]] += torch.tensor([[9.0], [5.0]])
    row = only(findings(model, (x, y), "mse"), "suspect_labels")
    assert re.findall(r"\d+", row.where)[:2] == ["31", "8"] and row.value == pytest.approx(81)


def test_fail_on():
    x, y = points()
    hinted = gradcli.Problem(nn.Linear(6, 3), (x * 3, y))
    warned = gradcli.Problem(nn.Linear(6, 3), (x * 300, y))
    broken = gradcli.Problem(nn.Sequential(nn.Linear(6, 3), nn.Softmax(1)), (x, y))
    assert set(gradcli.doctor(hinted).table["severity"]) == {"hint"}
    failed = [
        [gradcli.doctor(problem, level).failed for level in (None, "error", "warning")]
        for problem in (hinted, warned, broken)
    ]
    assert failed == [[False, False, False], [False, False, True], [False, True, True]]
    with pytest.raises(gradcli.InputError, match="fail_on"):
        gradcli.doctor(hinted, "hint")
