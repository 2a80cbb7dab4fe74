"""Guessing the loss from the kind of target and from the model's output."""

import torch
from torch import Tensor

from gradcli.starting.draft import Draft
from gradcli.starting.facts import Target


def guess_loss(target: Target | None, output: Tensor | None) -> tuple[str, str]:
    """A named loss and the reason for it. `output` is the model's on a batch, if it ran."""
    if target is None:
        return "causal_lm", "with no target, the model predicts each next token"
    binary = target.labels is not None and (
        set(target.labels) <= {"0", "1"} or (target.width == 1 and len(target.labels) == 2)
    )
    if output is None:
        one_each = not target.categorical
    else:
        one_each = output[0].numel() == target.width or not (target.labels or target.categorical)
    if one_each and binary:
        return "bce", "each target has two values, and its output is a logit"
    if one_each:
        return "mse", "the targets are quantities"
    if output is not None and torch.allclose(output.exp().sum(-1), output.new_ones(())):
        return "nll", "the targets are classes, and the outputs log-probabilities"
    return "cross_entropy", "the targets are classes, and the outputs logits"


def order_classes(draft: Draft, target: Target | None, output: Tensor | None) -> None:
    """List the labels where they are as many as the classes, but not the indices themselves."""
    loss = draft.values.get("loss")
    if not (target and target.labels and target.width == 1) or "data.classes" in draft.values:
        return
    if output is None:
        stated = (draft.values.get(f"model.args.{key}") for key in ("num_labels", "num_classes"))
        count = next(filter(None, stated), 0)
    else:
        count = 2 if loss == "bce" else output[0].numel()
    listed = loss in ("cross_entropy", "nll", "bce") and "data.factory" not in draft.values
    indices = [str(index) for index in range(count)]
    if listed and len(target.labels) == count and target.labels != indices:
        draft.guess("data.classes", target.labels, "sorted; must be the order of the outputs")
