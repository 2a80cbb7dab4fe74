"""Every `sh` block of every guide, in order, in an empty folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import cli  # noqa: F401

GUIDES = sorted((Path(__file__).parents[1] / "docs" / "guides").glob("*.md"))
COMMAND = re.compile(r"^.*<<-? ?'?(\w+)'?.*\n(?s:.*?)^\1$|^(?:.*\\\n)*.+", re.MULTILINE)
HUB_MODEL = re.compile(r"(--model|hf:|timm:) +[\w-]+/(?![\w./-]+\.py)")


def commands(guide):
    blocks = re.findall(r"^```sh\n(.*?)^```", guide.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [found[0] for block in blocks for found in COMMAND.finditer(block)]


def marked(guide):
    needs_hub = any(map(HUB_MODEL.search, commands(guide)))
    return pytest.param(guide, id=guide.stem, marks=[pytest.mark.pretrained] * needs_hub)


@pytest.mark.parametrize("guide", [marked(guide) for guide in GUIDES])
def test_the_commands_of_a_guide_run(guide, cli, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    assert commands(guide)
    for command in commands(guide):
        # A plain command runs in this process, which has imported torch already.
        if command.startswith("gradcli ") and not re.search(r"[|&;<>$`]", command):
            outcome = cli(*shlex.split(command.replace("\\\n", ""), comments=True)[1:])
            assert outcome.code == 0, f"{command}\n{outcome.err}"
        else:
            subprocess.run(["bash", "-e", "-o", "pipefail", "-c", command], check=True)
