"""A job of several ranks gives what one process gives."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

from tests.jobs.conftest import fill, torchrun
from tests.jobs.models import Net

DRIVER = Path(__file__).with_name("driver.py")
WORDS = "model.factory=models.py:Words data.args.tokens=true"
COMMANDS = [
    "sample-grads --cosine --by param --save {}.safetensors",
    "sample-grads --clip 0.5,2 --save {}.npy",
    "sample-grads data.args.count=2",
    "sample-grads model.args.middle=Dropout model.mode=train",
    "sample-grads model.args.middle=Norm model.mode=train",
    "sample-grads model.factory=models.py:Late --save {}.npy",
    "sample-grads --checkpoints epoch*.pt",
    "variance --by model --save {}.npy",
    "variance --by snr data.args.count=2",
    "variance --draw-size 3 --by model tract.lambda=0.1",
    "variance data.args.nan=9 --skip-nonfinite",
    f"variance {WORDS} --save {{}}.safetensors",
    "grads --save {}.safetensors",
    "check",
    "hessian-diag --save {}.npy",
    "hessian-diag --method estimate --tolerance 0.5",
    "hessian-diag --kind empirical-fisher",
    "jacobian --save {}.npy",
    "jacobian --by feature",
    "jacobian --by param",
    "spectrum --top 2 --kind ggn --params last.*",
    "spectrum --density --steps 5 --probes 1",
    "buckets --draw-size 3 --bucket-size 16 --top 40",
    "buckets --draw-size 1 --by model",
    "quantize --draw-size 2 --bits 3",
    "tract --trial --trial-steps 2 --save {}.npy",
    "implicit model.factory=models.py:equilibrium --steps 2 --solver anderson",
    "doctor",
    "report",
]
REFUSED = ["variance data.args.nan=9", "variance --save nowhere/x.npy", "variance --seed 1 x=1"]


def _prepared(folder):
    fill(folder)
    for epoch in range(2):
        torch.manual_seed(epoch)
        torch.save(Net().state_dict(), folder / f"epoch{epoch}.pt")
    outs = (f"r{n}" if line == "report" else f"r{n}.csv" for n, line in enumerate(COMMANDS))
    commands = [
        [*line.format(f"r{n}").split(), "--out", out]
        for (n, line), out in zip(enumerate(COMMANDS), outs)
    ]
    commands += [line.split() for line in REFUSED]
    (folder / "commands.json").write_text(json.dumps(commands))
    return folder


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = _prepared(tmp_path_factory.mktemp("alone"))
    [(code, _, err)] = torchrun(1, DRIVER, "commands.json", nodes=[{"cwd": folder}])
    assert code == 0, err
    assert _codes(folder, 0) == [0] * len(COMMANDS) + [1, 2, 2], err
    return folder, err


def _codes(folder, rank):
    return json.loads((folder / f"codes{rank}.json").read_text())


def _results(folder):
    files = [*folder.glob("r[0-9]*"), *folder.glob("r[0-9]*/*")]
    return {f.relative_to(folder) for f in files if f.suffix in (".csv", ".npy", ".safetensors")}


def _assert_same(expected, found):
    if expected.suffix == ".csv":
        tables = map(pd.read_csv, (expected, found))
        pd.testing.assert_frame_equal(*tables, rtol=1e-9, atol=1e-12, obj=expected.name)
        return
    load = load_file if expected.suffix == ".safetensors" else lambda path: {"": np.load(path)}
    expected, found = load(expected), load(found)
    assert expected.keys() == found.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-9, atol=1e-14)


def _messages(err):
    return [line for line in err.splitlines() if line.startswith(("Note: S", "Note: C", "Error"))]


@pytest.mark.parametrize(("nodes", "each"), [(1, 3), (2, 1)])
def test_every_analysis_equals_the_single_process(alone, tmp_path, nodes, each):
    folders = [_prepared(tmp_path / f"node{number}") for number in range(nodes)]
    outcomes = torchrun(each, DRIVER, "commands.json", nodes=[{"cwd": f} for f in folders])
    expected, messages = alone
    assert [code for code, _, _ in outcomes] == [0] * nodes, outcomes
    for rank in range(nodes * each):
        assert _codes(folders[rank // each], rank) == _codes(expected, 0), outcomes[0][2]
    assert _results(folders[0]) == _results(expected)
    for name in _results(expected):
        _assert_same(expected / name, folders[0] / name)
    assert _messages("".join(err for _, _, err in outcomes)) == _messages(messages)
    assert not any(map(_results, folders[1:]))
    assert not [path for folder in folders for path in folder.glob(".*")]


def test_rank_0_alone_prints(job, cli):
    [(code, out, err)] = torchrun(2, "-m", "gradcli", "sample-grads", "--batch-size", "23")
    assert code == 0, err
    assert out.splitlines()[0] == cli("sample-grads").out.splitlines()[0]
    assert [line.split(",")[0] for line in out.splitlines()[1:]] == list(map(str, range(23)))
    assert err.count("2 ranks on cpu") == 1


def test_an_error_on_another_node_ends_both_and_is_shown_by_rank_0(job):
    nodes = [{"SLEEP": "0.1"}, {"AT_LAST_SAMPLE": "raise"}]
    first, second = torchrun(1, "-m", "gradcli", "variance", "--out", "v.csv", nodes=nodes)
    assert first[0] == second[0] == 1
    assert "KeyError: 'the last sample'" in first[2] and "This happened on sample 22" in first[2]
    assert "KeyError" not in second[2]
    assert not Path("v.csv").exists()


def test_a_killed_rank_leaves_none_waiting(job):
    first, second = torchrun(1, "-m", "gradcli", "grads", nodes=[{}, {"AT_LAST_SAMPLE": "SIGKILL"}])
    assert first[0] == second[0] == 1
    assert "Another rank has stopped" in first[2]


def test_ranks_with_different_data_are_refused(job):
    first, _ = torchrun(1, "-m", "gradcli", "grads", nodes=[{}, {"DATA_SEED": "1"}])
    assert "The ranks differ in their data" in first[2]
