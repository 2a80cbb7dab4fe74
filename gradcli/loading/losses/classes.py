"""Losses over a class axis: one label per sample, or one per token or pixel."""

from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gradcli.errors import InputError
from gradcli.loading.losses.base import Loss, logits_of, misfit, scores_of, target_of, unit_free
from gradcli.loading.samples import Batch
from gradcli.precision import widened


@dataclass
class ClassLoss(Loss):
    """`cross_entropy` on logits, or `nll` on log-probabilities.

    Targets are class indices, or probabilities of the output's shape. With more axes than
    (samples, classes), the class axis is the second or the last, whichever fits the targets. Where
    both fit, it is `class_axis` if given, else what earlier batches showed, else the last for an
    output with `.logits` and the second for any other, as in torch.
    """

    name: str
    weight: Tensor | None = None
    ignore_index: int = -100
    label_smoothing: float = 0.0
    class_axis: int | None = None
    reduction: str = "mean"
    _axis_seen: int | None = field(default=None, init=False)

    def per_sample(self, output: Any, batch: Batch) -> Tensor:
        scores, target = self._aligned(output, batch)
        scores, classes = widened(scores), scores.shape[1]
        weight = None if self.weight is None else self.weight.to(scores)
        if weight is not None and weight.shape != (classes,):
            raise InputError(
                f"loss {self.name}: weight has {weight.numel()} entries but the model has "
                f"{classes} outputs. Give one weight per class."
            )
        soft = target.shape == scores.shape
        options: dict[str, Any] = {"weight": weight, "reduction": "none"}
        if soft:
            target = target.to(scores.dtype)
        else:
            target = self._indices(target, classes)
            options["ignore_index"] = self.ignore_index
        if self.name != "nll":
            values = F.cross_entropy(
                scores, target, label_smoothing=self.label_smoothing, **options
            )
        elif soft:
            raise misfit(self.name, scores, target, "Give class indices, or use cross_entropy.")
        else:
            values = F.nll_loss(scores, target, **options)
        values = values.reshape(batch.size, -1)
        if self.reduction == "sum":
            return values.sum(1)
        return values.mean(1) if soft else values.sum(1) / self._tokens(target, batch).clamp(min=1)

    def class_count(self, output: Any, batch: Batch) -> int | None:
        return self._aligned(output, batch)[0].shape[1] if self._one_label(output, batch) else None

    def columns(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        scores, target = self._aligned(output, batch)
        soft = target.shape == scores.shape
        if not self._one_label(output, batch):
            return {} if soft else {"tokens": self._tokens(target, batch)}
        label = target.float().argmax(1) if soft else target.long()
        return {"target": label.flatten(), "prediction": scores.argmax(1).flatten()}

    def _one_label(self, output: Any, batch: Batch) -> bool:
        # A sequence of one token is still a sequence, so the columns are the same in every batch.
        scores, target = scores_of(output, self.name), target_of(batch, self.name)
        sequence = scores.dim() > 2 and target.dim() > 1
        classes = self._aligned(output, batch)[0].shape[1]
        return not sequence and scores.numel() == batch.size * classes

    def _tokens(self, target: Tensor, batch: Batch) -> Tensor:
        return (target != self.ignore_index).reshape(batch.size, -1).sum(1)

    def _aligned(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Scores with their classes on axis 1, and targets, each sample's rows side by side."""
        given, target = scores_of(output, self.name), target_of(batch, self.name)
        scores = given
        if batch.size == 1 and scores.shape[:1] != (1,):
            scores = scores[None]
        elif scores.dim() == 2 and len(scores) == target.numel() > batch.size:
            scores = scores.reshape(*target.shape, -1)
        if scores.dim() < 2 or scores.shape[1:].numel() == 1:
            raise misfit(
                self.name, given, target, "One score per sample calls for the loss bce or mse."
            )
        soft = target.shape == scores.shape
        labels = unit_free(target.shape)
        without = {1: scores.shape[:1] + scores.shape[2:], -1: scores.shape[:-1]}
        fits = [
            axis
            for axis, rest in without.items()
            if scores.shape[axis] > 1
            and (soft or (rest[0] == batch.size and unit_free(rest) == labels))
            and self.class_axis in (None, axis)
        ]
        if not fits:
            raise misfit(
                self.name,
                given,
                target,
                "Targets are class indices shaped like the output without its class axis (the "
                "second or the last), or probabilities shaped like the output.",
            )
        if scores.dim() > 2 and self._axis(fits, output) == -1:
            return _class_last(scores, target, soft)
        return scores, target if soft else target.reshape(without[1])

    def _axis(self, fits: list[int], output: Any) -> int:
        if self._axis_seen is None:
            self._axis_seen = fits[-1] if logits_of(output) is not output else fits[0]
        if self._axis_seen not in fits:
            raise InputError(
                f"loss {self.name}: the class axis was taken to be {self._axis_seen} but a later "
                f"batch shows it to be {fits[0]}. Set the loss's argument class_axis to {fits[0]}."
            )
        return self._axis_seen

    def _indices(self, target: Tensor, classes: int) -> Tensor:
        indices = target.long()
        wrong = ((indices < 0) | (indices >= classes)) & (indices != self.ignore_index)
        wrong |= indices != target
        if wrong.any():
            raise InputError(
                f"loss {self.name}: the label {target[wrong][0].item()} is not a class index of a "
                f"model with {classes} outputs (0 to {classes - 1}). List the labels under "
                "`classes` in the order of the outputs, or set ignore_index if it marks padding."
            )
        return indices


class CausalLoss(ClassLoss):
    """`causal_lm`: the cross entropy of each token given those before it.

    The target is the unshifted labels, or the input ids if the data has none. A token counts only
    if both it and the position that predicts it are inside the `attention_mask`.
    """

    def per_sample(self, output: Any, batch: Batch) -> Tensor:
        if _is_next_tokens(batch.target, _first_input(batch)):
            raise InputError(
                "loss causal_lm: the targets are shifted already, each being the next input "
                "token. Use the loss cross_entropy, or give unshifted labels."
            )
        return super().per_sample(output, batch)

    def _one_label(self, output: Any, batch: Batch) -> bool:
        return False

    def _aligned(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        scores = scores_of(output, self.name)
        tokens = _first_input(batch)
        given = tokens if batch.target is None else batch.target
        labels = target_of(Batch((), {}, given, batch.size), self.name)
        if batch.size == 1 and scores.dim() < 3:
            scores = scores.reshape(1, -1, scores.shape[-1])
        # Prompt tuning puts positions of its own before those of the text.
        lead = scores.shape[1] - labels.shape[-1] if scores.dim() == 3 else -1
        prompted = logits_of(output) is not output and getattr(tokens, "shape", 0) == labels.shape
        if labels.dim() != 2 or len(scores) != batch.size or lead < 0 or (lead and not prompted):
            raise misfit(
                self.name,
                scores,
                labels,
                "It needs logits of shape (samples, tokens, vocabulary) and a label per token.",
            )
        following = labels[:, 1:] if labels.is_floating_point() else labels[:, 1:].long()
        mask = batch.kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == labels.shape:
            padded = (mask[:, 1:] == 0) | (mask[:, :-1] == 0)
            following = following.masked_fill(padded, self.ignore_index)
        return _class_last(scores, F.pad(following, (lead, 1), value=self.ignore_index), False)


def _first_input(batch: Batch) -> Any:
    inputs = [batch.kwargs.get("input_ids"), *batch.args, *batch.kwargs.values()]
    return next((part for part in inputs if part is not None), None)


def _is_next_tokens(labels: Any, tokens: Any) -> bool:
    """Whether `labels` run one ahead of `tokens`, for long enough to rule out chance."""
    if not (isinstance(labels, Tensor) and isinstance(tokens, Tensor)):
        return False
    if tokens.shape != labels.shape or labels.dim() != 2 or labels.shape[1] < 8:
        return False
    return bool((labels[:, :-1] == tokens[:, 1:]).all() & (labels != tokens).any())


def _class_last(scores: Tensor, target: Tensor, soft: bool) -> tuple[Tensor, Tensor]:
    """Views with a row per token, over which torch's softmax runs on contiguous memory."""
    shape = (-1, scores.shape[-1])
    return scores.reshape(shape), target.reshape(shape if soft else -1)
