"""Reading checkpoints and tensor files without running code from them."""

import argparse
import datetime
import pickle
import types
import zipfile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch

from gradcli.errors import InputError
from gradcli.loading import pickles
from gradcli.loading.items import as_tensor, mapped


def read_tensors(path: Path, trust_pickle: bool) -> Any:
    """The contents of a `.safetensors`, `.npz` or `torch.save` file, on the CPU.

    Arrays of numbers come back as tensors. Besides tensors and plain containers, a file may hold
    NumPy numbers, paths, dates, `argparse.Namespace` and OmegaConf settings. Any other pickled
    class is refused without being run, unless `trust_pickle` is set.
    """
    path = Path(path)
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except OSError as error:
        raise InputError(
            f"{path}: cannot read this file ({error.strerror}). Check the path."
        ) from None
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: this is a Git LFS pointer, not the file. Run git lfs pull.")
    try:
        if path.suffix.lower() == ".safetensors" or head[8:10] == b'{"':
            return safetensors.torch.load_file(path, device="cpu")
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            with path.open("rb") as file:
                _read_array(path, file, trust_pickle)
            raise InputError(
                f"{path}: a .npy file holds one array, with no name. Save named arrays, as with "
                "numpy.savez(file, x=inputs, y=targets)."
            )
        reader = _read_npz if path.suffix.lower() == ".npz" else _read_torch
        return mapped(_finished, reader(path, trust_pickle))
    except (InputError, MemoryError):
        raise
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path}: it needs code that cannot be found ({error}). "
            "Make that code importable, or save plain tensors such as model.state_dict()."
        ) from None
    except Exception as error:  # a damaged file fails in each of the readers in many ways
        raise pickles.damaged(path, type(error).__name__ if head else "it is empty") from None


def _read_npz(path: Path, trust_pickle: bool) -> dict[str, Any]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = _read_array(path, member, trust_pickle)
    return arrays


def _read_array(path: Path, stream: IO[bytes], trust_pickle: bool) -> np.ndarray:
    try:
        return np.lib.format.read_array(stream, allow_pickle=trust_pickle)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        stream.seek(0)
        raise pickles.object_array(path, stream) from None


def _read_torch(path: Path, trust_pickle: bool) -> Any:
    # An open file keeps torch from choosing a reader by the suffix.
    with path.open("rb") as file, torch.serialization.safe_globals(_HARMLESS):
        if not trust_pickle and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    raise pickles.refusal(path, "a TorchScript program")
        try:
            return torch.load(file, map_location="cpu", weights_only=not trust_pickle)
        except pickle.UnpicklingError:
            if trust_pickle:
                raise
            raise pickles.unloadable(path, [name for _, name in _HARMLESS]) from None


class _Inert:
    """Takes the place of a pickled class, and only records what it was built from."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Array(_Inert):
    """A pickled NumPy array. NumPy's own constructors could be made to forge object pointers."""


def _decoded(dtype: _Inert, raw: Any) -> np.ndarray | None:
    kind = np.dtype(dtype.args[0]).newbyteorder(dtype.state[1])
    return np.frombuffer(raw, kind) if kind.kind in "biufcSU" and isinstance(raw, bytes) else None


def _scalar(dtype: _Inert, raw: Any) -> Any:
    values = _decoded(dtype, raw) if raw else None
    return None if values is None else values.item()


def _finished(value: Any) -> Any:
    if isinstance(value, _Array):
        _, shape, dtype, fortran, raw = value.state
        flat = _decoded(dtype, raw)
        value = None if flat is None else flat.reshape(shape, order="F" if fortran else "C")
    numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return as_tensor(value) if numeric else value


_STAND_INS: dict[Any, list[str]] = {
    argparse.Namespace: ["argparse.Namespace"],
    types.SimpleNamespace: ["types.SimpleNamespace"],
    datetime.datetime: ["datetime.datetime"],
    datetime.date: ["datetime.date"],
    datetime.timedelta: ["datetime.timedelta"],
    datetime.timezone: ["datetime.timezone"],
    **{
        pure: [
            f"pathlib.{home}{name}"
            for home in ("", "_local.")
            for name in (pure.__name__, pure.__name__.removeprefix("Pure"))
        ]
        for pure in (PurePosixPath, PureWindowsPath)
    },
    dict: [
        "builtins.dict",
        "lightning.fabric.utilities.data.AttributeDict",
        "lightning_fabric.utilities.data.AttributeDict",
        "pytorch_lightning.utilities.parsing.AttributeDict",
    ],
    (lambda *_: {}): ["collections.defaultdict"],
    (lambda: b""): ["builtins.bytes"],
    _scalar: ["numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"],
    _Array: ["numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"],
    _Inert: [
        "numpy.dtype",
        "numpy.ndarray",
        "typing.Any",
        *(f"builtins.{name}" for name in ("list", "int", "float", "str", "bool", "range")),
        "omegaconf.base.ContainerMetadata",
        "omegaconf.base.Metadata",
        "omegaconf.dictconfig.DictConfig",
        "omegaconf.listconfig.ListConfig",
        *(
            f"omegaconf.nodes.{name}Node"
            for name in ("Any", "String", "Integer", "Float", "Boolean")
        ),
    ],
}
_HARMLESS: list[Any] = [(code, name) for code, names in _STAND_INS.items() for name in names]
