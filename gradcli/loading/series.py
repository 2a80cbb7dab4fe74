"""The checkpoints that a pattern names, in the order of training. Nothing here imports torch."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from gradcli.errors import InputError

Checkpoints = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""A glob pattern or a path, or several of them."""


def find_checkpoints(checkpoints: Checkpoints) -> dict[str, Path]:
    """Each checkpoint under its label, with epoch2 before epoch10.

    A label is the path from the deepest folder that holds them all, so no two are the same.
    """
    if isinstance(checkpoints, str) or not isinstance(checkpoints, Iterable):
        checkpoints = [checkpoints]
    patterns = list(checkpoints)
    if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise InputError(
            f"checkpoints: got {patterns!r}. Give a pattern such as 'runs/*.pt', or paths."
        )
    paths = {path for pattern in patterns for path in _matches(os.fspath(pattern))}
    root = os.path.commonpath([path.parent for path in paths])
    return {
        os.fsencode(path.relative_to(root).as_posix()).decode(errors="backslashreplace"): path
        for path in sorted(paths, key=lambda path: (list(map(natural, path.parts)), path))
    }


def saved_files(save: str | os.PathLike[str], labels: Iterable[str]) -> dict[str, Path]:
    """A file per checkpoint in place of `save`: `grads.npy` gives `grads.epoch2.npy`."""
    save, labels = Path(save), list(labels)
    tags = [os.path.splitext(label)[0].replace("/", "_") for label in labels]
    if len({tag.lower() for tag in tags}) < len(tags):
        tags = [f"{number}.{label.replace('/', '_')}" for number, label in enumerate(labels, 1)]
    return {
        label: save.parent / f"{save.stem}.{tag}{save.suffix}" for label, tag in zip(labels, tags)
    }


def _matches(pattern: str) -> list[Path]:
    expanded = os.path.expanduser(pattern)
    # A file's own name may hold brackets.
    names = [expanded] if os.path.exists(expanded) else glob.glob(expanded, recursive=True)
    if not names:
        raise InputError(
            f"--checkpoints {pattern}: nothing matches. Give a pattern such as 'runs/*.pt', "
            "relative to the working directory."
        )
    return [Path(os.path.abspath(name)) for name in names]


def natural(name: str) -> list[str | int]:
    """A sort key without case and with digits as numbers, which is also timm's for its folders."""
    return [int(run) if i % 2 else run for i, run in enumerate(re.split(r"(\d+)", name.lower()))]
