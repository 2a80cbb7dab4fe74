import csv
import io
import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest

from gradcli.cli import app

RECIPES = Path(__file__).parents[2] / "recipes"

MODEL = """\
from torch import nn

class Net(nn.Linear):
    def __init__(self, width=2):
        super().__init__(width, 2)

    def forward(self, x):
        {statement}
        return super().forward(x)
"""


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self.err
        return list(csv.DictReader(io.StringIO(self.out, newline="")))


@pytest.fixture
def cli(capfd):
    """Run a command in this process, and give back the stdout that it claims for good."""

    def invoke(*words):
        descriptor = os.dup(1)
        try:
            with redirect_stdout(sys.stdout), pytest.raises(SystemExit) as stop:
                app([str(word) for word in words], prog_name="gradcli")
        finally:
            os.dup2(descriptor, 1)
            os.close(descriptor)
        return Outcome(stop.value.code, *capfd.readouterr())

    return invoke


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with a small problem in recipe.yaml."""
    monkeypatch.chdir(tmp_path)
    write_model("pass")
    rows = "".join(f"{i % 2},{i / 7},{(i * i) % 5}\n" for i in range(12))
    Path("data.csv").write_text(f"label,a,b\n{rows}")
    Path("recipe.yaml").write_text(
        "model: {factory: model.py:Net}\n"
        "data: {csv: data.csv, target: label}\n"
        "loss: cross_entropy\n"
    )
    return tmp_path


def assert_refused(outcome, *mentions):
    assert (outcome.code, outcome.out) == (2, ""), outcome.err
    [message] = outcome.err.splitlines()
    for mention in mentions:
        assert mention in message


def write_model(statement):
    """Put a model in the working directory whose forward pass starts with `statement`."""
    Path("model.py").write_text(MODEL.format(statement=statement))
