"""How much memory a batch may take, and what to do when it runs out all the same."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from gradcli.arguments import parsed_size
from gradcli.engine import heap
from gradcli.errors import InputError, in_bytes

# Without a budget, a run may take this share of what is free as it starts.
_SHARE_OF_FREE = 0.8
# Set aside for the rules' temporary tensors, and for what the allocator cannot reuse.
_SCRATCH = {"cpu": 160 << 20, "cuda": 1 << 30}
_LEAST_ROOM = 4 << 20


class Crowded(Exception):
    """Memory ran out before anything of the batch was counted, so its halves can follow."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError | Crowded):
        return True
    return isinstance(error, RuntimeError) and "can't allocate memory" in str(error)


@contextmanager
def uncounted() -> Iterator[None]:
    """Marks work on a batch that has added nothing to any total."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise Crowded from error
        raise


def _host_free() -> int:
    """What the machine has free, within the limits on this process and its container."""
    limits, process = [psutil.virtual_memory().available], psutil.Process()
    held = process.memory_info()
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - held.rss)
    if psutil.LINUX and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(cap - held.vms)
    return min(limits)


def require_room(size: int, what: str, remedy: str, device: torch.device | None = None) -> None:
    """Refuse a result that is larger than the free memory of the host, or of a GPU."""
    if size < 1 << 26:
        return
    free = _host_free() if device is None else _held_and_free(device)[1]
    if size > free:
        raise InputError(
            f"{what} would take {in_bytes(size)} of memory, and {in_bytes(free)} is free. {remedy}"
        )


def require_rows(rows: int, columns: int, remedy: str) -> None:
    """Refuse a table that would not fit, with so many numbers held for each row."""
    require_room(8 * rows * columns, f"A table of {rows:,} rows", remedy)


def _held_and_free(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":
        return psutil.Process().memory_info().rss, _host_free()
    held = torch.cuda.memory_allocated(device)
    return held, torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - held


class Budget:
    """The room for a batch: the limit, less what the process holds and what totals will take.

    Attributes:
        stated: The limit that the user gave, if any.
    """

    def __init__(self, device: torch.device, given: int | str | None) -> None:
        self._device = device
        self.stated = None if given is None else parsed_size(given)
        held, free = _held_and_free(device)
        self._limit = self.stated or held + int(_SHARE_OF_FREE * free)
        self._taken = held + _SCRATCH[device.type]
        self._least = 0

    def reserve(self, size: int, what: str) -> None:
        """Set aside the bytes of totals that grow with the model, or refuse them."""
        require_room(size, what, "Narrow --params.", self._device)
        self._taken += size

    def room(self) -> int:
        return max(self._limit - self._taken, _LEAST_ROOM)

    def fitting(self, each: float) -> int:
        """How many samples of `each` bytes fit. A power of two, so that it seldom varies."""
        self._least = self._least or int(each)
        count = int(self.room() // each)
        return 1 << max(0, count.bit_length() - 1)

    def make_way(self, size: float) -> None:
        """Release freed memory, if keeping it while `size` more is taken could pass the limit."""
        if self.stated and self._device.type == "cpu":
            held = psutil.Process().memory_info().rss
            if held + size + _SCRATCH["cpu"] > self.stated:
                heap.release()

    def notes(self) -> list[str]:
        needed = self._taken + self._least
        if self.stated is None or needed <= self.stated:
            return []
        return [
            f"--memory {in_bytes(self.stated)} is less than the {in_bytes(needed)} that the "
            "libraries, weights, data, totals and one sample may take. The smallest batches were "
            "used."
        ]
