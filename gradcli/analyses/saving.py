"""`--save`: tensors written to `.safetensors` or `.npy` a block at a time, in any order.

Neither format's library can write a tensor that is not whole in memory. Both are a header and then
raw row-major data, so the file is laid out first and each block is written at its own offset.
"""

import json
import math
import os
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from io import FileIO
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gradcli import ranks
from gradcli.engine.behaviour import Restart
from gradcli.engine.session import Session
from gradcli.errors import InputError, in_bytes
from gradcli.files import replacing, scratch_beside
from gradcli.precision import working

Destination = str | os.PathLike[str] | None

_GATHERED_BYTES = 1 << 24


class TensorFile:
    """Holds, for each name, `rows` tensors of its shape. What is never written stays zero.

    `rows` is a count, for a leading axis; the suffixes of separate entries; or None for neither.
    In `.npy`, each row is all the names' tensors, flattened and joined after any `leading` axes
    that their shapes share.
    """

    def __init__(
        self,
        file: FileIO,
        joined: bool,
        shapes: Mapping[str, tuple[int, ...]],
        rows: int | Sequence[str] | None,
        dtype: torch.dtype,
        leading: tuple[int, ...],
    ) -> None:
        self._file, self._dtype, self.joined = file, working(dtype), joined
        count = 1 if rows is None else rows if isinstance(rows, int) else len(rows)
        width = self._dtype.itemsize
        self._runs = math.prod(leading) if joined else 1
        sizes = {name: math.prod(shape) // self._runs * width for name, shape in shapes.items()}
        row_bytes = sum(sizes.values())
        if joined:
            shape = (*(() if rows is None else (count,)), *leading, row_bytes // width)
            header = {"descr": f"<f{width}", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        else:
            file.write(_safetensors_header(_entries(shapes, rows), width))
        starts = accumulate(
            (size * (1 if joined else count) for size in sizes.values()), initial=file.tell()
        )
        self._places: dict[str | None, tuple[int, int]] = {
            name: (start, row_bytes if joined else size)
            for (name, size), start in zip(sizes.items(), starts)
        }
        self._places[None] = file.tell(), row_bytes
        self._data = range(file.tell(), file.tell() + count * self._runs * row_bytes)

    def allocate(self, name: Path) -> None:
        """Give the file its full length, or refuse if the disk could not fill it."""
        needed = self._data.stop - 512 * getattr(os.fstat(self._file.fileno()), "st_blocks", 0)
        if needed > (free := shutil.disk_usage(Path(self._file.name).parent).free):
            raise InputError(
                f"--save {name}: the file would take {in_bytes(self._data.stop)}, and the disk has "
                f"{in_bytes(free)} free. Narrow --params or --limit, or choose another disk."
            )
        self._file.truncate(self._data.stop)
        # Writing into blocks that are reserved takes a third of the time. Other ranks' files stay
        # sparse, as each holds only a share of the rows.
        if ranks.leads() and sys.platform == "linux":
            os.posix_fallocate(self._file.fileno(), 0, self._data.stop)

    def gather(self) -> None:
        """Bring the rows that other ranks wrote into rank 0's file."""
        if ranks.size() == 1:
            return
        integers = torch.int32 if self._dtype.itemsize == 4 else torch.int64
        sign = torch.iinfo(integers).min
        for start in self._data[::_GATHERED_BYTES]:
            data = bytearray(min(_GATHERED_BYTES, self._data.stop - start))
            self._file.seek(start)
            self._file.readinto(data)
            # With its sign bit flipped, an unwritten zero is the least integer of all.
            words = torch.frombuffer(data, dtype=integers).bitwise_xor_(sign)
            ranks.exchanged("saving")
            ranks.combine(words, "MAX")
            if ranks.leads():
                self._put(start, words.bitwise_xor_(sign).numpy())

    def _put(self, offset: int, data: np.ndarray) -> None:
        self._file.seek(offset)
        left = data.data.cast("B")
        while left:
            left = left[self._file.write(left) :]

    def write(self, name: str | None, rows: Sequence[int], values: Tensor) -> None:
        """Store `values[i]` as row `rows[i]` of `name`; in a `joined` file, None names all."""
        start, stride = self._places[name]
        block = values.reshape(len(rows), self._runs, -1).to("cpu", self._dtype).contiguous()
        if stride == block[0, 0].nbytes and rows[-1] - rows[0] == len(rows) - 1 and _ascend(rows):
            self._put(start + rows[0] * self._runs * stride, block.numpy())
            return
        for row, runs in zip(rows, block.numpy()):
            for place, data in enumerate(runs, row * self._runs):
                self._put(start + place * stride, data)


def _ascend(rows: Sequence[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise(rows))


def _entries(
    shapes: Mapping[str, tuple[int, ...]], rows: int | Sequence[str] | None
) -> Mapping[str, tuple[int, ...]]:
    if rows is None:
        return shapes
    if isinstance(rows, int):
        return {name: (rows, *shape) for name, shape in shapes.items()}
    return {f"{name}.{row}": shape for name, shape in shapes.items() for row in rows}


def _safetensors_header(entries: Mapping[str, tuple[int, ...]], width: int) -> bytes:
    ends = list(accumulate((math.prod(shape) * width for shape in entries.values()), initial=0))
    table = {
        name: {"dtype": f"F{8 * width}", "shape": shape, "data_offsets": ends[i : i + 2]}
        for i, (name, shape) in enumerate(entries.items())
    }
    text = json.dumps(table).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


@contextmanager
def saving(
    session: Session,
    destination: Destination,
    rows: int | Sequence[str] | None = None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    leading: tuple[int, ...] = (),
) -> Iterator[TensorFile | None]:
    """A `TensorFile` that appears at `destination` if the block ends well; None without one.

    A count of `rows` is of samples, which each rank writes to a file of its own during a pass.
    Anything else is written once, by rank 0. The `shapes` are by default the parameters'.
    """
    by_sample = isinstance(rows, int)
    if destination is None or not (by_sample or ranks.leads()):
        yield None
        return
    path, shapes = Path(destination), shapes or session.shapes
    suffix = path.suffix.lower()
    if suffix not in (".safetensors", ".npy"):
        raise InputError(f"--save {path}: unknown format. End the name in .safetensors or .npy.")
    with ExitStack() as stack:
        if ranks.leads():
            scratch = stack.enter_context(replacing(path))
        else:  # this may be another machine, without the folder
            path = path if path.parent.is_dir() else Path(tempfile.gettempdir(), path.name)
            scratch = stack.enter_context(scratch_beside(path))
        journal = session.journal if by_sample else None
        written = stack.enter_context(journal.keeping(path)) if journal else scratch
        if journal:
            scratch.unlink()  # a kill would leave it behind
        written.touch()
        with written.open("r+b", buffering=0) as file:
            tensors = TensorFile(file, suffix == ".npy", shapes, rows, session.dtype, leading)
            tensors.allocate(path)
            try:
                yield tensors
            except Restart:
                if journal:
                    written.unlink()  # a row that the next attempt leaves at zero must be zero
                raise
            if by_sample:
                tensors.gather()
        written.replace(scratch)
