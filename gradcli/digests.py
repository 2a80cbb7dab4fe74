"""Checksums that tell whether weights, samples or files are the same as elsewhere or earlier."""

import zlib
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


def digest(value: Any, start: int = 0) -> int:
    """Of the tensors, arrays, numbers and text in nested containers."""
    if isinstance(value, Tensor):
        dense = value.detach().cpu().to_dense() if not value.is_quantized else value.int_repr()
        value = dense.resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(np.ascontiguousarray(value).data, start)
    if isinstance(value, str | bytes | int | float | np.generic):
        return zlib.crc32(ascii(value).encode(), start)
    if hasattr(value, "__array_interface__") and not isinstance(value, np.ndarray):  # an image
        return digest(np.asarray(value), start)
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    for part in value if isinstance(value, tuple | list | np.ndarray) else ():
        start = digest(part, start)
    return start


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
