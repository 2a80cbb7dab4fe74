from pathlib import Path

import pytest
import torch

import gradcli
from gradcli.render import formats
from tests.cli.conftest import assert_refused, write_model

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize(
    ("word", "mentions"),
    [
        ("absent.yaml", ["absent.yaml"]),
        ("data.csv=absent.csv", ["absent.csv"]),
        ("data.limt=3", ["limt", "'limit'"]),
        ("model.args.width=5", ["model", "data"]),
        ("[red]\x1b[2J.yaml", [r"[red]\x1b[2J.yaml"]),
    ],
)
def test_bad_input_gives_one_message(cli, word, mentions):
    assert_refused(cli("variance", word), *mentions)


def test_cuda_without_a_gpu_is_refused(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert_refused(cli("variance", "--device", "cuda"), "cuda")


@pytest.mark.parametrize(
    "line", ["--batch-size 0", "--clip 1,x", "--device gpu", "--by weight", "--top 0"]
)
def test_a_bad_option_is_named(cli, line):
    option, value = line.split()
    outcome = cli("sample-grads", option, value)
    assert outcome.code == 2
    assert f"Invalid value for '{option}'" in outcome.err


@pytest.mark.parametrize(
    ("line", "mention"),
    [
        ("--out table.txt", ".csv"),
        ("--out absent/table.csv", "folder"),
        ("--out table.csv --format json", "--format"),
    ],
)
def test_a_bad_out_is_refused_before_loading(cli, monkeypatch, line, mention):
    monkeypatch.setattr(gradcli, "load", None)
    assert_refused(cli("grads", *line.split()), mention)


@pytest.mark.parametrize(
    ("statement", "code"),
    [("raise KeyError('mine')", 1), ("raise SystemExit(0)", 1), ("raise KeyboardInterrupt", 130)],
)
def test_a_failed_run_leaves_an_existing_file_as_it_was(cli, project, statement, code):
    write_model(statement)
    Path("old.csv").write_text("earlier")
    assert cli("grads", "--out", "old.csv").code == code
    assert Path("old.csv").read_text() == "earlier"
    assert not list(project.glob("*partial*"))


def test_a_full_disk_gives_one_message(cli, monkeypatch):
    def write_file(table, path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(formats, "write_file", write_file)
    outcome = cli("grads", "--out", "new.csv")
    assert outcome.code == 1
    assert outcome.err == "Error: new.csv: could not write the result (No space left on device).\n"
    assert not Path("new.csv").exists()


def test_an_error_in_the_users_code_shows_only_their_frames(cli):
    write_model("e = KeyError('mine'); e.add_note('a hint\\x1b[2J'); raise e")
    outcome = cli("grads")
    frames = [line for line in outcome.err.splitlines() if line.startswith("  File")]
    assert outcome.code == 1
    assert frames
    assert all('model.py", line 8' in frame for frame in frames)
    assert "KeyError: 'mine'\na hint\\x1b[2J" in outcome.err


def test_an_error_of_our_own_shows_the_whole_traceback(cli, monkeypatch):
    monkeypatch.setattr(gradcli, "grads", None)
    outcome = cli("grads")
    assert outcome.code == 1
    assert "gradients.py" in outcome.err


def test_a_nonfinite_sample_fails_the_run_unless_skipped(cli):
    write_model("x = x / x[:, :1]")  # the first sample's first feature is zero
    outcome = cli("variance")
    assert (outcome.code, outcome.out) == (1, "")
    [message] = outcome.err.splitlines()
    assert "--skip-nonfinite" in message
    assert cli("variance", "--skip-nonfinite").rows[0]["draws"] == "11"
