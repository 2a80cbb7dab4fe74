"""Telling data that does not fit the model from a fault in the user's own code."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from gradcli.engine.memory import is_out_of_memory
from gradcli.errors import InputError, listing
from gradcli.layers.solvers import NotConverged
from gradcli.loading.samples import Batch

_LIBRARIES = {"gradcli", "peft", "timm", "torch", "torchvision", "transformers"}
_MISFITS = (RuntimeError, IndexError, TypeError, ValueError, AssertionError)


class Misfit(InputError):
    """The model refused its inputs. A smaller batch of them may still work."""


@contextmanager
def blaming(positions: list[int], inputs: str | None = None) -> Iterator[None]:
    """Name the samples in an error from the block, which calls the model if `inputs` are given.

    A complaint from inside a library about what the model was given becomes a `Misfit`. Anything
    else stays the user's own exception.
    """
    try:
        yield
    except InputError:
        raise
    except NotConverged as error:
        if len(error.failed) == len(positions):
            failed = sorted(position for position, bad in zip(positions, error.failed) if bad)
            error.add_note(f"This happened on sample {listing(failed)}.")
        raise
    except Exception as error:
        where = f"{'sample' if len(positions) == 1 else 'the batch with sample'} {positions[0]}"
        frames = list(traceback.walk_tb(error.__traceback__))[1:]
        own = [
            (frame, line)
            for frame, line in frames
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
        ]
        misfit = isinstance(error, _MISFITS) and not is_out_of_memory(error)
        if inputs is None or not misfit or own[-1:] == frames[-1:]:
            error.add_note(f"This happened on {where}.")
            raise
        place = f" at {Path(own[-1][0].f_code.co_filename).name}:{own[-1][1]}" if own else ""
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1].rstrip(".")
        raise Misfit(
            f"The model and the data do not fit: on {where}, given as {inputs}, the model "
            f"failed{place} with: {reason}. Check the model's args against the data's features "
            "and shape."
        ) from error


def described(value: object) -> str:
    """A tensor's type and shape, such as `float32 [32, 64]`."""
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"


def described_inputs(batch: Batch) -> str:
    """The arguments that the model is called with."""
    named = (f"{key}={described(v)}" for key, v in batch.kwargs.items() if torch.is_tensor(v))
    return ", ".join([*map(described, batch.args), *named])
