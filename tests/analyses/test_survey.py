"""A survey's tables are those of the commands, from fewer passes."""

import shlex

import pandas as pd
import pytest
import torch
from torch import nn

import gradcli
from gradcli.analyses import affordable
from gradcli.analyses.survey import survey
from gradcli.layers.fixed_point import FixedPoint
from tests.analyses.test_doctor import mlp, points
from tests.models import Net

pytestmark = pytest.mark.usefixtures("float64")

COMMANDS = {
    "doctor": ("doctor", {}),
    "grads": ("grads", {"by": "layer"}),
    "sample-grads": ("sample_grads", {}),
    "variance": ("variance", {"by": "layer"}),
    "snr": ("variance", {"by": "snr"}),
    "noise-scale": ("variance", {"by": "model"}),
    "hessian-diag": ("hessian_diag", {"by": "layer"}),
    "jacobian": ("jacobian", {}),
}


def assert_as_commands(problem, **options):
    found = survey(problem, **options)
    assert found.results.keys() | found.failures.keys() == COMMANDS.keys()
    for key, result in found.results.items():
        name, own = COMMANDS[key]
        expected = getattr(gradcli, name)(problem, **own, **options)
        pd.testing.assert_frame_equal(result.table, expected.table, rtol=1e-9, atol=1e-14)
        for part in ("setup", "summary", "notes", "rank_by", "analysis"):
            assert getattr(result, part) == getattr(expected, part), (key, part)
    return found


def faulty_model():
    model = Net(lambda m, x: m.net(x), net=mlp(6, 20, 8, 3), spare=nn.Linear(2, 2))
    model.net[0].bias.data[1:] = -100
    return model


@pytest.mark.parametrize("section", [{}, {"tract": {}}])
def test_tables_equal_the_commands(section):
    found = assert_as_commands(gradcli.Problem(faulty_model(), points(30), batch_size=8, **section))
    assert not found.failures
    assert {"dead_units", "unreached"} <= set(found.results["doctor"].table["check"])


def test_the_first_order_tables_take_two_passes():
    stages = []

    def progress(stage, done, total):
        stages.extend([stage] * (done == 0))

    survey(gradcli.Problem(mlp(6, 8, 3), points(30)), progress=progress)
    assert stages == ["gradients", "interval", "curvature", "jacobians"]


def test_a_nan_stops_only_the_aggregates():
    x, y = points(12)
    x[3, 0] = torch.nan
    problem = gradcli.Problem(mlp(6, 8, 3), (x, y))
    failures = assert_as_commands(problem).failures
    assert failures.keys() == {"variance", "snr", "noise-scale", "hessian-diag"}
    assert all("1 sample: 3" in reason for reason in failures.values())
    assert not assert_as_commands(problem, skip_nonfinite=True).failures


def test_a_loss_of_the_whole_batch_leaves_what_needs_no_samples():
    data = points(12)[0], torch.randn(12, 1)
    found = assert_as_commands(gradcli.Problem(mlp(6, 8, 1), data, lambda z, y: (z - y).norm()))
    assert {"doctor", "grads", "jacobian"} <= found.results.keys()
    assert "one value per sample" in found.failures["sample-grads"]


def test_a_problem_that_cannot_run_raises():
    with pytest.raises(gradcli.InputError, match="do not fit"):
        survey(gradcli.Problem(mlp(5, 8, 3), points(12)))


def test_checkpoints(tmp_path):
    problem = gradcli.Problem(mlp(6, 8, 3), points(12), checkpoints=str(tmp_path / "*.pt"))
    for step in (1, 2):
        torch.save(mlp(6, 8, 3).state_dict(), tmp_path / f"{step}.pt")
    assert not assert_as_commands(problem).failures

    broken = problem.model.state_dict() | {"2.bias": torch.full([3], torch.nan)}
    torch.save(broken, tmp_path / "3.pt")
    found = survey(problem)
    assert found.results["grads"].table["checkpoint"].nunique() == 3
    assert found.results["variance"].table["checkpoint"].nunique() == 2
    assert "could not run at 3" in found.results["variance"].notes[-1]


def test_costly_analyses_state_the_part_that_they_use(monkeypatch):
    monkeypatch.setattr(affordable, "BUDGET", 1e6)
    model = nn.Sequential(nn.Embedding(40, 8), nn.Tanh(), nn.Linear(8, 40))
    lines = [{"input": ids, "labels": ids} for ids in torch.randint(40, (50, 6))]
    problem = gradcli.Problem(model, lines, "causal_lm")
    found = survey(problem)
    assert len(found.results["sample-grads"].table) == 50
    for key in ("hessian-diag", "jacobian"):
        result, (name, own) = found.results[key], COMMANDS[key]
        words = shlex.split(result.notes[-1].partition("as in: ")[2])
        given = dict(word[2:].split("=") for word in words if "=" in word)
        stated = {option: list(map(int, text.split(","))) for option, text in given.items()}
        stated = {option: v if option == "outputs" else v[0] for option, v in stated.items()}
        if key == "hessian-diag":
            assert words[-2] == "--method"
            stated["method"] = words[-1]
        assert stated["limit"] < 50 and f"{stated['limit']} of 50 samples" in result.setup
        expected = getattr(gradcli, name)(problem, **own, **stated)
        pd.testing.assert_frame_equal(result.table, expected.table)
    assert len(stated["outputs"]) == 10


def test_an_equilibriums_solves_count_towards_the_budget(monkeypatch):
    monkeypatch.setattr(affordable, "BUDGET", 1e9)
    data = [(x, 0) for x in torch.randn(40, 3)]

    def setup(middle):
        problem = gradcli.Problem(nn.Sequential(nn.Linear(3, 3), middle), data, "cross_entropy")
        return affordable.affordable_hessian(problem, {}).setup

    assert " of 40 samples" not in setup(nn.Tanh())
    assert " of 40 samples" in setup(FixedPoint(lambda z, x: (z / 2 + x).tanh()))


def test_an_exact_diagonal_past_the_budget_is_probed_on_all_samples(monkeypatch):
    model = nn.Sequential(nn.Linear(30, 30), nn.Tanh(), nn.Linear(30, 2))
    problem = gradcli.Problem(model, [(x, 0) for x in torch.randn(8, 30)], "cross_entropy")
    assert not affordable.affordable_hessian(problem, {}).table["probes"].any()
    monkeypatch.setattr(affordable, "BUDGET", 2e9)
    result = affordable.affordable_hessian(problem, {})
    assert 0 < result.table["probes"].max() <= 32 and " of 8 samples" not in result.setup
