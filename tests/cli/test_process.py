"""What only a process of its own can show. Each that imports torch costs seconds."""

import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.cli.conftest import RECIPES, write_model

GRADCLI = [sys.executable, "-m", "gradcli"]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("--help", 0),
        ("--version", 0),
        ("variance -h", 0),
        ("variance --by weight", 2),
        ("variance data.limt=3", 2),
        ("variance --out absent/table.parquet", 2),
    ],
)
def test_help_and_early_errors_import_no_torch(project, line, code):
    command = [sys.executable, "-X", "importtime", "-m", "gradcli", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    assert done.returncode == code
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "numpy"}


def test_what_the_users_code_prints_goes_to_stderr(project):
    write_model(
        "import atexit, os; print('python'); os.write(1, b'descriptor'); "
        "atexit.register(print, 'exit handler')"
    )
    done = subprocess.run([*GRADCLI, "grads"], capture_output=True, text=True)
    assert [line.split(",")[0] for line in done.stdout.splitlines()] == ["name", "weight", "bias"]
    for source in ("python", "descriptor", "exit handler"):
        assert source in done.stderr


@pytest.mark.parametrize("format", ["csv", "table"])
def test_a_reader_that_stops_early_is_no_error(project, format):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*GRADCLI, "grads", "--format", format], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 0


def test_a_terminal_gets_progress_and_a_table():
    pty = pytest.importorskip("pty")
    screen, terminal = pty.openpty()
    command = [*GRADCLI, "variance", RECIPES / "digits_mlp.yaml"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        output = b""
        with suppress(OSError):  # how Linux reports that the other end has closed
            while chunk := os.read(screen, 4096):
                output += chunk
    os.close(screen)
    assert process.returncode == 0
    assert b"1,797/1,797" in output
    assert re.search(rb"fc1\.weight +4,096 ", output)


def test_an_interrupt_that_is_swallowed_still_stops_the_run(project):
    with open("model.py", "a") as model:
        model.write("import signal\ntry: signal.raise_signal(signal.SIGTERM)\nexcept: pass\n")
    done = subprocess.run([*GRADCLI, "grads", "--out", "rows.csv"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")
    assert not (project / "rows.csv").exists()
