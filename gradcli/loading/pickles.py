"""Refusing a pickle that could run code, and saying what it holds. Nothing here unpickles."""

import pickletools
import re
import zipfile
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from gradcli.errors import InputError, listing

_OF_TENSORS = re.compile(
    r"collections\.OrderedDict|_codecs\.encode|torch\.(_utils\._rebuild\w+|\w+Storage|Size)"
)
_LEGACY_PICKLES = 4  # a magic number, a version and a description of the system come first


def refusal(path: Path | str, contents: str) -> InputError:
    return InputError(
        f"{path}: it holds {contents}, and loading that can run code. Save plain tensors such as "
        "model.state_dict(), or pass --trust-pickle if you trust the file."
    )


def damaged(path: Path | str, cause: str) -> InputError:
    return InputError(
        f"{path}: this is damaged, or not a torch.save, .npz or .safetensors file ({cause}). "
        "Save or copy it again."
    )


def unloadable(path: Path, harmless: Container[str] = ()) -> InputError:
    """Why `torch.load(path, weights_only=True)` raised an `UnpicklingError`."""
    with suppress(Exception):  # torch lists only archives whose every instruction it knows
        if blocked := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            return refusal(path, listing(sorted(blocked)))
    names: list[str] = []
    whole = False
    with suppress(Exception), _pickled(path) as stream:
        for _ in range(_LEGACY_PICKLES):
            names.extend(_globals(stream))
            whole = bool(names)
            if whole:
                break
    blocked = sorted({n for n in names if n not in harmless and not _OF_TENSORS.fullmatch(n)})
    if blocked or whole:
        return refusal(path, listing(blocked) or "a pickle that cannot be checked")
    return damaged(path, "its pickle is incomplete")


def object_array(path: Path, stream: IO[bytes]) -> InputError:
    """The refusal of an array of Python objects, which `stream` holds in the .npy format."""
    names: set[str] = set()
    with suppress(ValueError):
        np.lib.format.read_magic(stream)
        stream.readline()
        names.update(name for name in _globals(stream) if not name.startswith("numpy."))
    classes = f" ({listing(sorted(names))})" if names else ""
    return refusal(path, f"an array of Python objects{classes}")


@contextmanager
def governed(trust_pickle: bool) -> Iterator[None]:
    """Have `trust_pickle` alone decide what libraries may unpickle, whatever they are passed."""
    original = torch.load

    def load(f: Any, *args: Any, **options: Any) -> Any:
        options["weights_only"] = not trust_pickle
        try:
            return original(f, *args, **options)
        except Exception as error:
            if not isinstance(f, str | Path) or not Path(f).is_file():
                raise
            if trust_pickle or "weights_only" not in str(error):
                raise damaged(f, type(error).__name__) from None
            raise unloadable(Path(f)) from None

    torch.load = load
    try:
        yield
    finally:
        torch.load = original


@contextmanager
def _pickled(path: Path) -> Iterator[IO[bytes]]:
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        with archive.open(name) as member:
            yield member


def _globals(stream: IO[bytes]) -> Iterator[str]:
    """The classes and functions that the next pickle in `stream` names."""
    memo: dict[Any, Any] = {}
    below = top = None
    for code, argument, _ in pickletools.genops(stream):
        if code.name in ("GLOBAL", "INST"):
            yield str(argument).replace(" ", ".")
        elif code.name == "STACK_GLOBAL":
            yield f"{below}.{top}"
        if code.name == "MEMOIZE" or code.name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = top
        elif code.name != "FRAME":
            below, top = top, memo.get(argument) if code.name.endswith("GET") else argument
