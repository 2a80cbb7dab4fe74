"""Checksums that tell whether weights, samples or files are the same as elsewhere or earlier."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

# An object that is no container may lead to a whole dataset or library, so few are followed.
_OBJECT_DEPTH = 2


def digest(value: Any, start: int = 0) -> int:
    """Of the tensors, arrays, numbers and text in nested containers and objects."""
    for data in _contents(value, {}, _OBJECT_DEPTH):
        start = zlib.crc32(data, start)
    return start


def _contents(value: Any, seen: dict[int, Any], depth: int) -> Iterator[bytes | memoryview]:
    if isinstance(value, Tensor) and not value.is_nested:
        dense = value.int_repr() if value.is_quantized else value.detach().to_dense()
        flat = dense.cpu().resolve_conj().resolve_neg().contiguous()
        yield flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data
    elif isinstance(value, str | bytes | int | float | np.generic | os.PathLike):
        yield ascii(value).encode()
    elif hasattr(value, "__array_interface__") and not np.asarray(value).dtype.hasobject:
        yield np.ascontiguousarray(value).view(np.uint8).data  # an array or an image
    elif id(value) not in seen:
        seen[id(value)] = value
        parts = _parts(value)
        if parts is None and depth and not (callable(value) or isinstance(value, ModuleType)):
            parts, depth = getattr(value, "__dict__", {}).values(), depth - 1
        for part in () if parts is None else parts:
            yield from _contents(part, seen, depth)


def _parts(value: Any) -> Iterable[Any] | None:
    """What a container holds; None for any other object."""
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, Tensor):
        return value.unbind()
    return value if isinstance(value, tuple | list) else None


def file_digest(path: Path) -> int | None:
    """Of a file's bytes, or of the names, sizes and times in a folder; None if there is neither."""
    if path.is_dir():
        files = sorted(file for file in path.rglob("[!.]*") if file.is_file())
        return digest([(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files])
    if not path.is_file():
        return None
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value
