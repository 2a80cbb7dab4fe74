"""Losses that compare each output element with its own target element."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gradcli.errors import InputError
from gradcli.loading.losses.base import Loss, misfit, scores_of, target_of, unit_free
from gradcli.loading.samples import Batch
from gradcli.precision import widened

_THRESHOLDS: dict[Callable[..., Tensor], float] = {
    F.binary_cross_entropy_with_logits: 0.0,
    F.binary_cross_entropy: 0.5,
}


@dataclass
class ElementwiseLoss(Loss):
    """One of torch's elementwise losses. Axes of length one are matched, never broadcast."""

    name: str
    function: Callable[..., Tensor]
    args: dict[str, Any]
    reduction: str = "mean"

    def per_sample(self, output: Any, batch: Batch) -> Tensor:
        scores, target = self._aligned(output, batch)
        scores = widened(scores)
        target = target.to(scores.dtype)
        if self.function in _THRESHOLDS:
            wrong = (target < 0) | (target > 1)
            if wrong.any():
                raise InputError(
                    f"loss {self.name}: the label {target[wrong][0].item():g} is outside 0 to 1. "
                    "List the two labels under `classes`, the negative one first."
                )
        args = {
            key: self._weight(key, value, scores) if isinstance(value, Tensor) else value
            for key, value in self.args.items()
        }
        values = self.function(scores, target, reduction="none", **args).reshape(batch.size, -1)
        return values.sum(1) if self.reduction == "sum" else values.mean(1)

    def class_count(self, output: Any, batch: Batch) -> int | None:
        single = scores_of(output, self.name).numel() == batch.size
        return 2 if single and self.function in _THRESHOLDS else None

    def columns(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        scores, target = self._aligned(output, batch)
        if scores.numel() != batch.size:
            return {}
        prediction = widened(scores.detach().flatten())
        if self.function in _THRESHOLDS:
            prediction = (prediction > _THRESHOLDS[self.function]).long()
        target = widened(target.detach().flatten())
        return {
            "target": target if target.is_floating_point() else target.long(),
            "prediction": prediction,
        }

    def _aligned(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        scores, target = scores_of(output, self.name), target_of(batch, self.name)
        if unit_free(scores.shape) != unit_free(target.shape):
            raise misfit(
                self.name,
                scores,
                target,
                "Each output needs a target of its own; for class indices, use cross_entropy.",
            )
        if scores.shape[:1] != (batch.size,):
            return scores.reshape(target.shape), target
        return scores, target.reshape(scores.shape)

    def _weight(self, key: str, weight: Tensor, scores: Tensor) -> Tensor:
        """`weight` beside the scores. It may not span samples, whose number is not the user's."""
        weight = weight.to(scores)
        if weight.numel() == 1:
            return weight.reshape(())
        room = (1, *scores.shape[1:])
        if weight.dim() > len(room) or any(
            length not in (1, fit) for length, fit in zip(weight.shape[::-1], room[::-1])
        ):
            raise InputError(
                f"loss {self.name}: {key} has shape {tuple(weight.shape)} but a sample's output "
                f"has shape {room[1:]}. Give one number, or one per output."
            )
        return weight
