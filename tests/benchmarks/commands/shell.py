"""Running commands as a user would, each in a process of its own."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.markdown import row

ROOT = Path(__file__).parents[3]
_LAUNCHER = Path(__file__).with_name("launcher.py")


class Failed(Exception):
    """A command did not end well."""


class Usage(NamedTuple):
    """`megabytes` is the peak resident memory of the largest process, in millions of bytes."""

    seconds: float
    megabytes: int


@dataclass
class Shell:
    """
    Attributes:
        folder: The working directory, for inputs and outputs.
        scale: Multiplies the numbers of samples.
        timeout: The seconds after which a command is stopped.
    """

    folder: Path
    device: str
    scale: float
    repeats: int
    timeout: float
    failures: int = 0

    def count(self, usual):
        return max(8, round(self.scale * usual))

    def python(self, *words, **environment):
        launch = [sys.executable, "-I", "-S", _LAUNCHER, str(self.timeout), sys.executable, *words]
        done = subprocess.run(
            launch,
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
            capture_output=True,
            text=True,
            check=True,
        )
        status, seconds, peak = json.loads(done.stdout)
        if seconds >= self.timeout:
            raise Failed(f"stopped after {self.timeout:.0f} s")
        if status:
            lines = [line for line in done.stderr.splitlines() if any(map(str.isalpha, line))]
            raise Failed(f"exit {status}: {' '.join(lines[-1:])[:100]}")
        return Usage(seconds, round(peak / 1e6))

    def gradcli(self, command, recipe, launch=(), **environment):
        """`command` is the subcommand with its options. `launch` goes between python and `-m`."""
        name, *options = shlex.split(command)
        words = name, str(recipe), *options, "--device", self.device
        return self.python(*launch, "-m", "gradcli", *words, **environment)

    def row(self, labels, figures, *arguments):
        """Print `figures(*arguments)` after the labels, or else why a command failed."""
        try:
            row(*labels, *figures(*arguments))
        except Failed as failure:
            self.failures += 1
            row(*labels, f"**{failure}**")
