import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import cli  # noqa: F401

RECIPE = """\
model: {factory: models.py:Net}
data: {factory: models.py:data}
loss: cross_entropy
dtype: float64
batch_size: 4
device: cpu
"""


def fill(folder):
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("models.py"), folder)
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path))
    return tmp_path


def start(*words, cwd=None, **variables):
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.terminate()
    return process.returncode, out, err


def torchrun(ranks, *words, nodes=None):
    """Start a job on loopback; with `nodes`, one part of it in each of those folders."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", port]
    nodes = nodes or [{}]
    started = [
        start(*launcher, "--nnodes", len(nodes), "--node-rank", number, *words, **node)
        for number, node in enumerate(nodes)
    ]
    return [finish(process) for process in started]
