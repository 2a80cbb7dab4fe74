"""The processes of a `torchrun` job. Outside `joined` there is one, and nothing here does any work.

Ranks meet only in `exchanged`, and move tensors only straight after it. A rank that fails goes
there too, with its error in place of a value, so the others raise it instead of waiting.

The job has groups of its own. torch's default group stays unset and torchrun's variables are
hidden, so the user's code neither shards its data again nor waits for other ranks.
"""

from __future__ import annotations

import os
import pickle
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gradcli.errors import InputError, Recoverable, RunError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")

# One rank may have all the work of a pass. A rank that dies is noticed at once, by its socket.
_PATIENCE = timedelta(days=7)
_POLL_SECONDS = 0.5
_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


class Lost(RunError):
    """The ranks can no longer reach one another."""


class _Failure(NamedTuple):
    error: BaseException


@dataclass
class _Job:
    rank: int
    size: int
    store: Any
    host: Any
    describe: Callable[[BaseException], str]
    gpus: Any = None
    meetings: int = 0
    steps: int = 0
    polled: float = 0.0


_job: _Job | None = None


def rank() -> int:
    return _job.rank if _job else 0


def size() -> int:
    return _job.size if _job else 1


def leads() -> bool:
    """Whether this process is the one that prints and writes files."""
    return rank() == 0


def is_shared(error: BaseException) -> bool:
    """Whether every rank is raising this error, or a copy of it."""
    return hasattr(error, "_on_all_ranks")


@contextmanager
def joined(describe: Callable[[BaseException], str]) -> Iterator[None]:
    """Take part in the job, if torchrun started this process. `describe` gives a traceback."""
    global _job
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield
        return
    import torch
    import torch.distributed as dist

    store, own, count = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"gradcli/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    for name in _VARIABLES:
        os.environ.pop(name, None)
    _job = _Job(own, count, store, dist.ProcessGroupGloo(store, own, count, _PATIENCE), describe)
    interrupted = False
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as error:
        interrupted = getattr(error, "code", 130) == 130
        raise
    finally:
        # torchrun stops all ranks once one has failed, so none may leave before rank 0 has spoken.
        if not interrupted:
            with suppress(RunError):
                exchanged("the end")
        # A group whose threads are still there as Python exits aborts the process.
        if _job.gpus is not None:
            _job.gpus.abort()
        _job.host = _job.gpus = None
        _job = None


def use(device: torch.device) -> None:
    """Send CUDA tensors by NCCL, if each rank has a GPU to itself. All else goes by gloo."""
    if _job is None or _job.gpus is not None:
        return
    places = exchanged("devices", (socket.gethostname(), device.type, device.index))
    if len(set(places)) == _job.size and all(kind == "cuda" for _, kind, _ in places):
        import torch.distributed as dist

        store, options = dist.PrefixStore("gpus", _job.store), dist.ProcessGroupNCCL.Options()
        _job.gpus = dist.ProcessGroupNCCL(store, _job.rank, _job.size, options)


def exchanged(label: str, value: Any = None) -> list[Any]:
    """Every rank's `value`, by rank. If a rank has failed, all raise the error of the first."""
    if _job is None:
        return [value]
    labels, values = zip(*_gathered(_job, (f"{label} in step {_job.steps}", value)))
    for number, other in enumerate(values):
        if isinstance(other, _Failure):
            error: Any = other.error
            error._on_all_ranks, error.rank = True, number
            _job.steps = _job.meetings  # the ranks may have got differently far
            raise error
    if len(set(labels)) > 1:
        raise Lost(
            f"The ranks went different ways, to {' and '.join(sorted(set(labels)))}. "
            "Give every machine the same command, files and versions."
        )
    return list(values)


def require_alike(what: str, values: list[Any]) -> None:
    """Refuse to go on if the ranks' `values` differ."""
    if any(value != values[0] for value in values):
        raise InputError(
            f"The ranks differ in {what}. Give every machine the same files, and seed any "
            "random choice in the recipe's code."
        )


def _gathered(job: _Job, value: Any) -> list[Any]:
    import torch

    def gather(own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(job.size)]
        _wait(lambda: job.host.allgather([parts], [own]))
        return parts

    job.meetings += 1
    data = bytearray(pickle.dumps(value))
    lengths = gather(torch.tensor([len(data)], device="cpu"))
    padded = torch.frombuffer(data.ljust(int(max(lengths))), dtype=torch.uint8)
    return [pickle.loads(part.numpy().data) for part in gather(padded)]


def _wait(start: Callable[[], Any]) -> Any:
    try:
        work = start()
        return work if isinstance(work, bool | None) else work.wait()
    except RuntimeError as error:
        raise Lost("Another rank has stopped or cannot be reached. See its output.") from error


@contextmanager
def together() -> Iterator[None]:
    """End the block in the same way on all ranks: with one rank's error, or with none."""
    if _job is None:
        yield
        return
    job = _job
    job.steps += 1
    try:
        yield
    except (Exception, SystemExit) as error:
        if is_shared(error) or isinstance(error, Lost):
            raise
        copy = error
        if not isinstance(error, InputError | RunError | Recoverable):
            copy = RunError(f"Rank {job.rank} failed.\n{job.describe(error).rstrip()}")
        _wait(lambda: job.store.set(f"stop/{job.meetings}", ""))
        try:
            exchanged("a failure", _Failure(copy))
        except Exception as first:
            if getattr(first, "rank", None) != job.rank:
                raise first from None
        error._on_all_ranks = True  # type: ignore[union-attr]
        raise
    exchanged("the end of a step")


def stop_if_another_failed() -> None:
    """Raise the error of a rank that is waiting with one. Cheap enough to call for every batch."""
    job = _job
    if job is not None and time.monotonic() > job.polled + _POLL_SECONDS:
        job.polled = time.monotonic()
        if _wait(lambda: job.store.check([f"stop/{job.meetings}"])):
            exchanged("a stop")


def combine(tensor: torch.Tensor, how: str = "SUM") -> None:
    """Replace a contiguous tensor by the SUM or MAX over the ranks, which have just met."""
    if _job is None:
        return
    import torch.distributed as dist

    group = _job.gpus if tensor.is_cuda and _job.gpus is not None else _job.host
    sent = tensor if group is _job.gpus else tensor.cpu()
    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, how)
    _wait(lambda: group.allreduce([sent], options))
    if sent is not tensor:
        tensor.copy_(sent)


def from_leader(tensor: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """Rank 0's tensor, on `device`. The other ranks give None."""
    import torch

    shape, dtype = exchanged("a tensor", tensor is None or (tensor.shape, tensor.dtype))[0]
    tensor = torch.zeros(shape, dtype=dtype, device=device) if tensor is None else tensor.to(device)
    tensor = tensor.contiguous()
    combine(tensor)
    return tensor


def led(solve: Callable[[Callable[[T], U]], V], call: Callable[[T | None], U]) -> V:
    """`solve(call)` on rank 0 alone. For each of its calls, the others make one with None."""
    if not leads():
        while (result := exchanged("a solver")[0]) is None:
            call(None)
        return result[0]

    def announced(value: T) -> U:
        exchanged("a solver")
        return call(value)

    return exchanged("a solver", (solve(announced),))[0][0]
