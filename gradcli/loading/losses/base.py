"""What the engine asks of a loss, and the reading of outputs and targets that all losses share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradcli.errors import InputError
from gradcli.loading.samples import Batch


class NotPerSample(InputError):
    """A scalar loss is neither the mean nor the sum of its values on single samples."""


class Loss(ABC):
    """A loss that can be told apart by sample.

    In every method, `output` is whatever the model returned, and `batch` is on its device.
    """

    name: str

    @abstractmethod
    def per_sample(self, output: Any, batch: Batch) -> Tensor:
        """ℓᵢ for each sample: differentiable, of shape (batch.size,), in float32 or better."""

    def total(self, output: Any, batch: Batch) -> Tensor:
        """Σℓᵢ, or for a loss that has no ℓᵢ, its value on the batch times the batch's size."""
        return self.per_sample(output, batch).sum()

    def class_count(self, output: Any, batch: Batch) -> int | None:
        """The number of classes, if each sample has one label. Labels need not be in range."""
        return None

    @abstractmethod
    def columns(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """Detached `target`, `prediction` and `tokens` of shape (batch.size,), where they apply."""


def logits_of(output: Any) -> Any:
    """`output.logits` where there is such a thing, else `output`."""
    logits = getattr(output, "logits", None)
    return logits if isinstance(logits, Tensor) else output


def main_tensor(output: Any) -> Tensor | None:
    """The tensor in a model's output that a named loss applies to."""
    output = logits_of(output)
    if isinstance(output, Mapping):
        keys = list(output) if len(output) == 1 else ["logits", "out", "output"]
        return next((main_tensor(output[key]) for key in keys if key in output), None)
    if isinstance(output, tuple | list) and output:
        return main_tensor(output[0])
    return output if isinstance(output, Tensor) else None


def scores_of(output: Any, loss: str) -> Tensor:
    """`main_tensor`, which must exist and hold real numbers."""
    scores = main_tensor(output)
    if scores is None or not scores.is_floating_point():
        found = type(output).__name__ if scores is None else f"tensor of {scores.dtype}"
        raise InputError(
            f"loss {loss}: found no scores in the {found} that the model returned. Return a "
            "floating-point tensor, a tuple that starts with one, or something with `logits`; "
            "or write a loss of your own."
        )
    return scores


def target_of(batch: Batch, loss: str) -> Tensor:
    """The batch's target, which must be a tensor with one row per sample."""
    target = batch.target
    if not isinstance(target, Tensor):
        found = "no targets" if target is None else f"a {type(target).__name__} as its targets"
        raise InputError(
            f"loss {loss}: the data has {found}. Give each sample a number or a tensor as its "
            "target; for next-token prediction, use the loss causal_lm."
        )
    if target.dim() == 0 and batch.size == 1:
        return target[None]
    if target.shape[:1] != (batch.size,):
        raise InputError(
            f"loss {loss}: the targets of {batch.size} samples have shape {tuple(target.shape)}. "
            "They need one row per sample along their first axis."
        )
    return target


def misfit(loss: str, scores: Tensor, target: Tensor, remedy: str) -> InputError:
    """The error for an output and a target whose shapes do not go together."""
    return InputError(
        f"loss {loss}: the model's output has shape {tuple(scores.shape)}, which does not fit "
        f"targets of shape {tuple(target.shape)}. {remedy}"
    )


def unit_free(shape: torch.Size) -> list[int]:
    """`shape` without its axes of length one. Shapes that agree in this are matched."""
    return [length for length in shape if length != 1]
