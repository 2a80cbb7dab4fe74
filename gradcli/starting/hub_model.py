"""The `model` section for Hugging Face and timm. No pretrained weights are downloaded."""

import re
from pathlib import Path
from typing import Any

from gradcli.errors import InputError
from gradcli.loading import hub
from gradcli.loading.extras import require
from gradcli.loading.models import from_timm
from gradcli.starting.draft import Draft
from gradcli.starting.facts import Facts

_MOST_SAMPLES = 256


def saved_task(draft: Draft, name: str) -> tuple[str | None, Any]:
    """A Hugging Face model's task and config, or None twice if the hub does not give them."""
    try:
        base = hub.adapter_config(name).base_model_name_or_path if hub.is_adapter(name) else name
        task = hub.chosen_task(None, base, None if base == name else name, {})
        return task, hub.load_config(base, {})
    except InputError as error:
        if "/" not in name and not Path(name).is_dir():
            raise InputError(
                f"--model {name}: give FILE.py:NAME, a Hugging Face id or folder, or timm/NAME. "
                f"As a Hugging Face id: {str(error).partition(': ')[2]}"
            ) from None
        draft.warnings.append(f"The task is a guess from the data alone. {error}")
        return None, None


def fit_hub_model(draft: Draft, task: str | None, config: Any, facts: Facts) -> str | None:
    """Choose the head. Returns the loss, where the task settles it."""
    _limit(draft, facts)
    target = facts.target
    if target is None:
        return "causal_lm" if task in (None, "causal_lm") else "cross_entropy"
    if task == "seq2seq" or (task in ("causal_lm", "masked_lm") and not facts.is_text):
        return "causal_lm" if task == "causal_lm" else "cross_entropy"
    own_head = task is not None and task.endswith("classification")
    if facts.is_text and task != "text_classification":
        draft.guess("model.task", "text_classification", "the texts have a target")
    elif task is None or "data.factory" in draft.values:
        return None
    labels = (own_head and hub.label_names(config)) or []
    known = {alias.casefold() for label in labels for alias in (label, *label.split(", "))}
    named = [label.casefold().replace("_", " ") for label in target.labels or []]
    if (named and set(named) <= known) or (own_head and _imagenet(draft, facts, config.num_labels)):
        return None
    if own_head and config.num_labels == target.outputs:
        if labels and not all(map(str.isdigit, named)):
            draft.guess("data.classes", target.labels, f"the model calls them {', '.join(labels)}")
    else:
        draft.guess("model.args.num_labels", target.outputs, "a new, untrained head")
        if own_head:
            draft.state("model.args.ignore_mismatched_sizes", True)
    return None


def fit_timm_model(draft: Draft, name: str, facts: Facts) -> None:
    _limit(draft, facts)
    own: Any = from_timm(name, {"pretrained": False}, None, False).module.num_classes
    if facts.target and facts.target.outputs != own and not _imagenet(draft, facts, own):
        head = "" if "model.checkpoint" in draft.values else ", in a new, untrained head"
        draft.guess("model.args.num_classes", facts.target.outputs, f"as many as the data{head}")


def _imagenet(draft: Draft, facts: Facts, outputs: int) -> bool:
    """Give folders named like n01440764 their places among ImageNet's classes."""
    labels = (facts.target and facts.target.labels) or [""]
    if outputs != 1000 or not all(re.fullmatch(r"n\d{8}", label) for label in labels):
        return False
    names = require("timm.data", "vision").ImageNetInfo().label_names()
    places = {label: names.index(label) for label in labels if label in names}
    draft.guess("data.classes", places, "their places among ImageNet's 1,000 classes")
    return True


def _limit(draft: Draft, facts: Facts) -> None:
    if facts.count > _MOST_SAMPLES:
        draft.guess("data.limit", _MOST_SAMPLES, f"of {facts.count:,}, for a quick first look")
