"""What a user waits for: start-up, and each command on small and on large data."""

from functools import partial

import gradcli
from tests.benchmarks import pretrained
from tests.benchmarks.commands import inputs
from tests.benchmarks.commands.shell import ROOT
from tests.benchmarks.markdown import heading, row
from tests.benchmarks.timing import interleaved

_RECIPES = ROOT / "recipes"
_USAGE = "Time (s)", "Peak (MB)"
_SMALL = {
    "digits_mlp": [
        *("check", "grads", "variance", "variance --by model", "variance --draw-size 32"),
        *("sample-grads", "sample-grads --by param", "sample-grads --cosine"),
        *("sample-grads --clip 0.1,1", "sample-grads --save g.safetensors"),
        *("sample-grads --out rows.xlsx", "variance --plot plot.png"),
        *("hessian-diag", "jacobian", "spectrum", "buckets", "quantize"),
        *("doctor", "report --out report"),
    ],
    "digits_tract": ["tract --trial"],
    "digits_deq": ["implicit"],
}
_TABLE = [
    *("check", "grads", "variance", "variance --draw-size 32"),
    *("sample-grads", "sample-grads --by param"),
    *("sample-grads --cosine", "sample-grads --params '*bias' --save g.npy"),
    *("hessian-diag", "jacobian", "buckets", "doctor", "report --out report"),
]
_IMAGES = ["variance", "sample-grads", "sample-grads --cosine --save g.npy", "report --out report"]
_CURVATURE = {
    "distilgpt2": ["hessian-diag", "spectrum", "jacobian --outputs -1,-2,-3"],
    "resnet18": ["hessian-diag", "spectrum", "jacobian"],
}


def start(shell):
    """Start-up"""
    jobs = {
        "help": partial(shell.python, "-m", "gradcli", "--help"),
        "imports": partial(shell.python, "-c", "import torch, pandas"),
        "digits": partial(shell.gradcli, "variance", _RECIPES / "digits_mlp.yaml"),
    }
    timers = {name: lambda job=job: job().seconds for name, job in jobs.items()}
    times = interleaved(timers, shell.repeats)
    heading("Command", "Time (s)", "Target (s)")
    row("`gradcli --help`", times["help"], "0.3")
    row('`python -c "import torch, pandas"`', times["imports"], "")
    row("`gradcli variance recipes/digits_mlp.yaml`", times["digits"], "")
    row("The difference", times["digits"] - times["imports"], "1")


def _rows(shell, label, recipe, commands):
    for command in commands:
        shell.row((label, f"`{command}`"), shell.gradcli, command, recipe)


def small(shell):
    """Every command on the 1,797 digits"""
    heading("Recipe", "Command", *_USAGE)
    for name, commands in _SMALL.items():
        _rows(shell, name, _RECIPES / f"{name}.yaml", commands)


def table(shell):
    """A large CSV"""
    count = shell.count(1_000_000)
    heading("Rows", "Command", *_USAGE)
    _rows(shell, count, inputs.table(shell.folder, count), _TABLE)


def images(shell):
    """A large folder of images"""
    count = shell.count(10_000)
    heading("Images", "Command", *_USAGE)
    _rows(shell, count, inputs.images(shell.folder, count), _IMAGES)


def _folder(shell, name):
    (shell.folder / name).mkdir()
    return shell.folder / name


def accuracy(shell):
    """Pretrained models: the largest error of six norms against a float64 loop"""
    heading("Model", "Error", "Weights on rules")
    for name in pretrained.MODELS:
        recipe = pretrained.written(name, _folder(shell, name), 6)
        error, share = pretrained.accuracy(gradcli.load(recipe, device=shell.device))
        row(name, f"{error:.0e}", f"{share:.0%}")


def curvature(shell):
    """Curvature of pretrained models"""
    count = shell.count(32)
    heading(f"Model, on {count} samples", "Command", *_USAGE)
    for name, commands in _CURVATURE.items():
        _rows(shell, name, pretrained.written(name, _folder(shell, name), count), commands)
