"""A run that is stopped and resumed gives what an uninterrupted one gives."""

import signal
from pathlib import Path

import pytest
import torch

from gradcli.engine import journal
from gradcli.engine.batches import Batches
from tests.jobs.conftest import finish, start
from tests.jobs.models import Net


@pytest.fixture
def batches(job, monkeypatch):
    """Save after every batch. Counts the batches run, and interrupts number `stop`."""
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(journal, "_SECONDS_OF_A_WHOLE_PASS", 0)
    monkeypatch.setattr(journal, "_SHARE_OF_TIME", 1e9)
    counter, run = {"done": 0, "stop": None}, Batches.run

    def counted(self, batch, add):
        run(self, batch, add)
        counter["done"] += 1
        if counter["done"] == counter["stop"]:
            raise KeyboardInterrupt

    monkeypatch.setattr(Batches, "run", counted)
    return counter


def _contents():
    return {p.name: p.read_bytes() for p in Path().glob("result*") if p.suffix != ".json"}


@pytest.mark.parametrize(
    "line",
    [
        "sample-grads --cosine --save result.safetensors",
        "sample-grads --clip 1 --dtype float32 model.args.middle=Dropout model.mode=train",
        "sample-grads --checkpoints epoch*.pt",
        "variance --by model --dtype float32 --save result.npy",
        "variance --draw-size 3 tract.lambda=0.1",
        "grads",
        "check",
        "hessian-diag --method estimate --tolerance 0.5",
        "jacobian --save result.npy",
        "spectrum --density --steps 3 --probes 1",
        "buckets --draw-size 3",
        "quantize --draw-size 2 --bits 3",
        "implicit model.factory=models.py:equilibrium --steps 2 --tau 1 --solver anderson",
        "doctor",
    ],
)
def test_a_resumed_run_gives_the_same_bytes_and_repeats_little(batches, cli, line):
    for epoch in range(2):
        torch.save(Net().state_dict(), f"epoch{epoch}.pt")
    words = [*line.split(), "--out", "result.csv"]
    whole = cli(*words)
    assert whole.code == 0, whole.err
    expected, total = _contents(), batches["done"]
    for path in expected:
        Path(path).write_text("earlier")

    batches.update(done=0, stop=total * 3 // 4)
    stopped = cli(*words)
    assert stopped.code == 130 and "--resume" in stopped.err
    assert set(_contents().values()) == {b"earlier"}
    resumed = cli(*words, "--resume")
    assert resumed.code == 0, resumed.err
    assert _contents() == expected
    assert batches["done"] <= total + 3
    assert resumed.err.replace("Note: The run went on from its saved state.\n", "") == whole.err
    assert not list(Path().glob(".*"))


def _change_code():
    Path("models.py").write_text(Path("models.py").read_text().replace("tanh", "relu"))


@pytest.mark.parametrize(
    ("words", "change", "named"),
    [
        (["loss=nll"], None, "the recipe"),
        (["--by", "layer"], None, "the options"),
        ([], lambda _: torch.save(Net().state_dict(), "weights.pt"), "the weights"),
        ([], lambda patch: patch.setenv("DATA_SEED", "1"), "the data"),
        ([], lambda _: _change_code(), "models.py"),
    ],
)
def test_a_change_is_refused_and_the_state_kept(batches, cli, monkeypatch, words, change, named):
    torch.save(Net().state_dict(), "weights.pt")
    command = ["variance", "model.checkpoint=weights.pt", "--out", "result.csv"]
    batches["stop"] = 3
    assert cli(*command).code == 130
    if change:
        change(monkeypatch)
    refused = cli(*command, *words, "--resume")
    assert refused.code == 2 and named in refused.err
    assert Path(".result.csv.resume").is_dir()
    assert cli(*command, *words).code == 0
    assert not list(Path().glob(".*"))


def test_lost_or_damaged_state_is_computed_again(batches, cli):
    words = ["sample-grads", "--save", "result.npy", "--out", "result.csv"]
    assert "No state was saved" in cli(*words, "--resume").err
    expected = _contents()
    for pattern in (".*.partial", ".result.csv.resume/[!r]*", ".result.csv.resume/record"):
        batches.update(done=0, stop=4)
        assert cli(*words).code == 130
        for path in Path().glob(pattern):
            path.unlink() if path.suffix else path.write_bytes(b"damaged")
        assert cli(*words, "--resume").code == 0
        assert _contents() == expected


def test_resume_needs_out(job, cli):
    outcome = cli("variance", "--resume")
    assert outcome.code == 2 and "--out" in outcome.err


def test_a_killed_process_is_resumed(job, cli):
    words = ["sample-grads", "--save", "result.npy", "--out", "result.csv"]
    assert cli(*words).code == 0
    expected = _contents()
    killed = start("-m", "gradcli", *words, "--quiet", SLEEP="0.25", AT_LAST_SAMPLE="SIGKILL")
    assert finish(killed)[0] == -signal.SIGKILL
    assert _contents() == expected
    Path("result.npy").unlink()
    assert "went on from its saved state" in cli(*words, "--resume").err
    assert _contents() == expected
    assert not list(Path().glob(".*"))
