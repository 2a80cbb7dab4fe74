import json
from pathlib import Path

import pandas as pd
import pytest

import gradcli
from tests.cli.conftest import RECIPES

COMMANDS = ["sample-grads", "variance", "grads", "check"]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", ["digits_mlp", "digits_cnn", "text_transformer"])
def test_bundled_recipes_run(cli, name, command):
    rows = cli(command, RECIPES / f"{name}.yaml", "--limit", 16).rows
    if command == "sample-grads":
        assert len(rows) == 16
        # Untrained weights, or pixels at the wrong scale, would give 2.3 or more.
        assert 0.01 < sum(float(row["loss"]) for row in rows) / 16 < 1.6
    else:
        assert rows[-1]["name"].endswith(".bias")


def test_the_digits_mlp_has_a_resolved_noise_scale(cli):
    [row] = cli("variance", RECIPES / "digits_mlp.yaml", "--by", "model").rows
    low, scale, high = (float(row[f"noise_scale{end}"]) for end in ("_low", "", "_high"))
    assert low < scale < high < 1797


@pytest.mark.pretrained
def test_the_distilgpt2_recipe_runs(cli):
    assert len(cli("sample-grads", RECIPES / "distilgpt2.yaml").rows) == 32


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        (
            "sample-grads --cosine --top 3 --sort loss",
            {"cosine": True, "top": 3, "sort": "loss"},
        ),
        ("sample-grads --clip 0.1,2", {"clip": [0.1, 2]}),
        ("sample-grads --by param --limit 5 --seed 3", {"by": "param", "limit": 5, "seed": 3}),
        ("variance --draw-size 2 --draws 4", {"draw_size": 2, "draws": 4}),
        ("variance --by bucket --bucket-size 3", {"by": "bucket", "bucket_size": 3}),
        ("grads --params bias --dtype float64", {"params": "bias", "dtype": "float64"}),
        ("grads --params bias --params weight --batch-size 5", {"batch_size": 5}),
    ],
)
def test_a_command_prints_what_its_function_returns(cli, project, line, arguments):
    command, *options = line.split()
    settings = {key: arguments[key] for key in ("limit", "seed") if key in arguments}
    function = getattr(gradcli, command.replace("-", "_"))
    expected = function(gradcli.load("recipe.yaml", **settings), **arguments).table
    printed = pd.DataFrame(json.loads(cli(command, *options, "--format", "json").out))
    pd.testing.assert_frame_equal(
        printed.fillna(-1), expected.fillna(-1), check_dtype=False, check_exact=True
    )


@pytest.mark.parametrize("command", ["sample-grads", "variance", "grads"])
def test_save_writes_tensors(cli, project, command):
    assert cli(command, "--save", "tensors.npy").rows
    assert Path("tensors.npy").read_bytes().startswith(b"\x93NUMPY")


def test_an_override_may_come_first(cli, project):
    assert len(cli("sample-grads", "data.limit=5", "seed=1").rows) == 5


def test_an_option_beats_the_recipe(cli, project):
    assert len(cli("sample-grads", "data.limit=5", "--limit", 3).rows) == 3


def test_a_recipes_path_may_hold_an_equals_sign(cli, project):
    Path("recipe.yaml").rename("lr=0.1.yaml")
    assert len(cli("sample-grads", "lr=0.1.yaml", "data.limit=4").rows) == 4


def test_the_summary_follows_a_table_and_otherwise_goes_to_stderr(cli, project):
    result = gradcli.variance(gradcli.load("recipe.yaml"))
    table, piped = cli("variance", "--format", "table"), cli("variance")
    assert result.summary[0] in table.out
    assert result.summary[0] in piped.err
    assert result.summary[0] not in table.err + piped.out
    for sentence in (result.setup, result.notes[0]):
        assert sentence in table.err
        assert sentence in piped.err


def test_quiet_leaves_only_the_result(cli, project):
    outcome = cli("variance", "--quiet")
    assert (outcome.out, outcome.err) == (cli("variance").out, "")


def test_out_takes_the_place_of_stdout(cli, project):
    outcome = cli("grads", "--out", "grads.TSV")
    assert (outcome.code, outcome.out) == (0, "")
    assert Path("grads.TSV").read_text() == cli("grads").out.replace(",", "\t")


def test_ids_stay_text(cli, project):
    Path("data.csv").write_text("key,label,a,b\n=SUM(A1),0,1,2\n[red]\x1b[1m,1,3,4\n-3,1,5,6\n")
    rows = cli("sample-grads", "data.id=key").rows
    assert [row["id"] for row in rows] == ["'=SUM(A1)", "[red]\x1b[1m", "-3"]
    table = cli("sample-grads", "data.id=key", "--format", "table").out
    assert " =SUM(A1) " in table
    assert r"[red]\x1b[1m" in table
