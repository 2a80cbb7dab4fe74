import copy
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import gradcli
from gradcli.analyses.sweep import each_checkpoint
from gradcli.loading.series import find_checkpoints, saved_files
from tests.cli.conftest import RECIPES, assert_refused

pytestmark = pytest.mark.usefixtures("project")
LABELS = ["epoch1.pt", "epoch2.pt", "epoch10.pt"]
SWEEP = ("--checkpoints", "runs/*.pt")


@pytest.fixture
def states(project):
    Path("runs").mkdir()
    generator = torch.Generator().manual_seed(0)
    states = {}
    for label in LABELS:
        shapes = {"weight": (2, 2), "bias": (2,)}
        states[label] = {k: torch.randn(*v, generator=generator) for k, v in shapes.items()}
        wrapped = {f"module.{key}": value for key, value in states[label].items()}
        torch.save({"model": wrapped, "epoch": 1}, f"runs/{label}")
    return states


def table_of(outcome):
    assert outcome.code == 0, outcome.err
    return pd.read_csv(io.StringIO(outcome.out))


def losses_and_squares(state):
    """By the closed form of a linear softmax model."""
    data = torch.tensor(pd.read_csv("data.csv").to_numpy())
    x, y = data[:, 1:], data[:, 0].long()
    logits = F.linear(x, state["weight"].double(), state["bias"].double())
    squares = (logits.softmax(1) - F.one_hot(y)).square().sum(1) * (x.square().sum(1) + 1)
    return F.cross_entropy(logits, y, reduction="none").numpy(), squares.numpy()


@pytest.mark.parametrize(
    "line",
    [
        "sample-grads --by param",
        "sample-grads --clip 0.1,1",
        "sample-grads --sort loss:asc --top 2",
        "variance",
        "grads",
        "check",
        "hessian-diag",
        "jacobian",
        "spectrum",
        "buckets --draw-size 2",
        "quantize --draw-size 2 --bits 3",
        "tract model.factory=torch.nn:Linear model.args.in_features=2 model.args.out_features=2",
    ],
)
def test_a_sweep_is_each_checkpoints_own_run(cli, states, line):
    table = table_of(cli(*line.split(), "model.checkpoint=absent.pt", *SWEEP))
    assert table.columns[0] == "checkpoint"
    assert table["checkpoint"].unique().tolist() == LABELS
    for label in LABELS:
        alone = table_of(cli(*line.split(), f"model.checkpoint=runs/{label}"))
        rows = table[table["checkpoint"] == label].reset_index(drop=True)
        pd.testing.assert_frame_equal(rows[alone.columns], alone, check_dtype=False)


@pytest.mark.parametrize(
    ("words", "column"),
    [("", "self_influence"), ("--sort mean_loss", "mean_loss")],
)
def test_the_same_samples_are_on_top_at_each_checkpoint(cli, states, words, column):
    losses, squares = np.mean([losses_and_squares(state) for state in states.values()], axis=0)
    top = np.argsort(-(losses if column == "mean_loss" else squares))[:4]
    table = table_of(cli("sample-grads", *SWEEP, "--top", 4, *words.split()))
    assert table["sample"].tolist() == top.tolist() * 3
    assert table["checkpoint"].tolist() == np.repeat(LABELS, 4).tolist()
    np.testing.assert_allclose(table["mean_loss"], np.tile(losses[top], 3), rtol=1e-5)
    np.testing.assert_allclose(table["self_influence"], np.tile(squares[top], 3), rtol=1e-5)


def test_a_mean_is_undefined_if_any_checkpoint_is(cli, states):
    torch.save({"weight": torch.full((2, 2), torch.nan), "bias": torch.zeros(2)}, "runs/epoch3.pt")
    assert table_of(cli("sample-grads", *SWEEP))["mean_loss"].isna().all()
    outcome = cli("variance", *SWEEP)
    assert outcome.code == 1
    assert "epoch3.pt" in outcome.err


def test_flipped_labels_rank_highest():
    data = pd.read_csv(RECIPES.parent / "sample_models/data/digits.csv")
    x = torch.tensor(data.drop(columns="label").to_numpy() / 16).float()
    y, random = torch.tensor(data["label"].to_numpy()), np.random.default_rng(0)
    flipped = random.choice(len(y), len(y) // 20, replace=False)
    y[flipped] = (y[flipped] + torch.tensor(random.integers(1, 10, len(flipped)))) % 10
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(10):
        for batch in torch.randperm(len(y)).split(32):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        torch.save(model.state_dict(), f"epoch{epoch}.pt")
    problem = gradcli.Problem(model, (x, y), checkpoints="epoch*.pt")
    for sort in ("mean_loss", "self_influence"):
        table = gradcli.sample_grads(problem, top=len(flipped), sort=sort).table
        assert table["sample"].isin(flipped).mean() >= 0.85


def test_data_loads_once_and_notes_come_once(cli, states):
    Path("data.py").write_text(
        "import torch\ndef make():\n    print('loading')\n"
        "    return torch.rand(6, 2), torch.arange(6) % 2\n"
    )
    errors = cli("grads", "data={factory: 'data.py:make'}", *SWEEP).err
    assert errors.count("loading") == errors.count("took the weights from") == 1
    assert "untrained" not in errors


def test_labels_tell_files_of_one_name_apart():
    names = ["run9/best.pt", "run10/best.pt", "run10/best.bin", "run10_best.pt"]
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    labels = list(find_checkpoints("**/*best.*"))
    assert labels == [names[0], names[2], names[1], names[3]]
    assert len(set(saved_files("g.npy", labels).values())) == 4


def test_save_writes_a_file_per_checkpoint(cli, states):
    table = table_of(cli("grads", "--by", "model", *SWEEP, "--save", "g.npy"))
    norms = [np.linalg.norm(np.load(f"g.epoch{n}.npy")) for n in (1, 2, 10)]
    np.testing.assert_allclose(norms, table["grad_norm"], rtol=1e-5)


@pytest.mark.parametrize(
    ("line", "mentions"),
    [
        ("--checkpoints none/*.pt", ["none/*.pt", "nothing matches"]),
        ("--checkpoints runs/epoch1.pt runs/epoch2.pt", ["quotes"]),
        ("recipe.yaml --checkpoints runs/epoch1.pt runs/epoch2.pt", ["quotes"]),
        ("--sort mean_loss", ["--checkpoints"]),
        ("--checkpoints runs/*.pt --sort mean_los", ["'mean_loss'"]),
        ("--checkpoints runs/*.pt --sort mean_loss --by layer", ["mean_loss"]),
    ],
)
def test_a_bad_sweep_is_refused(cli, states, line, mentions):
    assert_refused(cli("sample-grads", *line.split()), *mentions)


@pytest.mark.parametrize("fault", ["cut", "other", "folder"])
def test_a_bad_checkpoint_is_named_before_any_run(cli, states, fault):
    bad = Path("runs/epoch11.pt")
    if fault == "cut":
        bad.write_bytes(Path("runs/epoch1.pt").read_bytes()[:300])
    elif fault == "other":
        torch.save({"weight": torch.zeros(2, 2)}, bad)
    else:
        bad.mkdir()
    assert_refused(cli("grads", *SWEEP, "--save", "g.npy"), "epoch11.pt")
    assert not list(Path().glob("*.npy"))


def test_a_pickled_checkpoint_needs_trust(cli, states):
    torch.save(nn.Linear(2, 2), "runs/epoch11.pt")
    assert_refused(cli("grads", *SWEEP), "epoch11.pt", "--trust-pickle")
    assert len(cli("grads", *SWEEP, "--trust-pickle").rows) == 8


def test_nothing_is_left_over_for_the_next_checkpoint_or_the_caller():
    def make():
        return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))

    model, wide = make(), make().double()
    wide(torch.randn(5, 2).double())
    before = copy.deepcopy(model.state_dict())
    torch.save(wide.state_dict(), "a1.pt")
    save_file(make().state_dict(), "a2.safetensors")
    problem = gradcli.Problem(model, (torch.randn(6, 2), torch.arange(6) % 3))
    expected = [wide.state_dict(), load_file("a2.safetensors")]
    for (_, view), state in zip(each_checkpoint(problem, "a[12].*"), expected, strict=True):
        torch.testing.assert_close(dict(view.model.state_dict()), dict(state))
    with pytest.raises(gradcli.InputError):
        gradcli.grads(problem, by="nothing", checkpoints=Path().glob("a[12].*"))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_load_takes_checkpoints_and_an_analysis_overrides_them(states):
    problem = gradcli.load("recipe.yaml", "model.checkpoint=absent.pt", checkpoints="runs/*.pt")
    assert len(gradcli.grads(problem).table) == 6
    assert len(gradcli.grads(problem, checkpoints=[Path("runs/epoch2.pt")]).table) == 2
    first = gradcli.grads(problem, checkpoints=None).table
    assert first["weight_norm"][0] == pytest.approx(states["epoch1.pt"]["weight"].norm())


def test_hugging_face_folders_are_checkpoints(cli):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=260, n_positions=16, n_embd=8, n_layer=1, n_head=1)
    norms = []
    for step in (50, 100):
        model = transformers.GPT2LMHeadModel(config)
        model.save_pretrained(f"checkpoint-{step}")
        norms.append(torch.cat([p.detach().flatten() for p in model.parameters()]).norm())
    Path("lines.txt").write_text("one line\nanother\n")
    recipe = {"model": {"hf": "./checkpoint-50"}, "data": {"text": "lines.txt"}}
    recipe["data"]["tokenizer"] = "bytes"
    Path("recipe.yaml").write_text(json.dumps(recipe))
    table = table_of(cli("grads", "--by", "model", "--checkpoints", "checkpoint-*"))
    assert table["checkpoint"].tolist() == ["checkpoint-50", "checkpoint-100"]
    np.testing.assert_allclose(table["weight_norm"], norms, rtol=1e-6)
    problem = gradcli.Problem(model, gradcli.load().samples, "causal_lm")
    result = gradcli.grads(problem, by="model", checkpoints="checkpoint-*")
    np.testing.assert_allclose(result.table["weight_norm"], norms, rtol=1e-6)
