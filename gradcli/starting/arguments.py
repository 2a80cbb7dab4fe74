"""Guessing a model's constructor arguments from their names, the data and a checkpoint."""

import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from gradcli.loading.checkpoints import count_misfits, stored_sizes
from gradcli.starting.facts import Facts

Guesses = dict[str, tuple[Any, str]]
"""Each argument's value, and the reason for it."""

_SIZE = r"(features?|feats?|dims?|size|units)"
_INPUTS = rf"((n|num|d|dim)_?)?(in|inp|inputs?)(_?{_SIZE})?|(n|num)_?(features|feats?)|feature_dim"
_OUTPUTS = rf"((n|num|d|dim)_?)?(out|outputs?)(_?{_SIZE})?|((n|num|nb)_?)?(class(es)?|labels)"
_DEPTH = r".*(layers?|depth|blocks)"
_USUAL = {
    r".*(drop|dropout)(_\w+)?|p": 0.0,
    r".*heads?": 4,
    r"kernel.*": 3,
    r"hidden_?(sizes|dims)|(layer_)?(sizes|widths)": [64, 64],
    _DEPTH: 2,
    r"(use|has|with)_.*|bias": True,
    rf".*(hid|width|emb|latent|channels|filters|len|{_SIZE}).*|d_\w+|[dhkn]": 64,
}
_BY_TYPE = {"int": 64, "float": 0.1, "bool": True}
_DEEPEST = 24
_RESTARTS = 6
_FITS = "fits the checkpoint"


def required(factory: Callable[..., Any]) -> list[str]:
    return [part.name for part in _parameters(factory) if part.default is part.empty]


def from_names(factory: Callable[..., Any], facts: Facts) -> list[Guesses]:
    """Guesses to try in turn: what is required alone, then also what the data settles."""
    settled = _settled(facts)
    least: Guesses = {}
    extra: Guesses = {}
    for part in _parameters(factory):
        known = _looked_up(settled, part.name)
        if part.default is part.empty:
            annotation = getattr(part.annotation, "__name__", part.annotation)
            usual = _looked_up(_USUAL, part.name, _BY_TYPE.get(str(annotation)))
            if re.match("list|tuple|sequence", str(annotation), re.IGNORECASE):
                usual = [64, 64]
            reason = "required: fill it in" if usual is None else "required; a common value"
            least[part.name] = known or (usual, reason)
        elif known and known[0] != part.default:
            extra[part.name] = known
    passed_on = str(getattr(factory, "__module__", "")).startswith("torchvision.")
    if passed_on and (known := _looked_up(settled, "num_classes")):
        extra["num_classes"] = known
    return [least, least | extra] if extra else [least]


def from_checkpoint(factory: Callable[..., Any], start: Guesses, held: Any) -> Guesses | None:
    """Change one whole-number argument at a time until the weights fit; None if they never do."""

    def misfits(guesses: Guesses) -> float:
        try:
            with torch.device("meta"):
                return count_misfits(factory(**values(guesses)), held)
        except Exception:  # a constructor refuses a value in any way it likes
            return math.inf

    defaults = {part.name: part.default for part in _parameters(factory)} | values(start)
    names = [name for name, value in defaults.items() if type(value) is int]
    sizes = sorted(stored_sizes(held))
    # In a stack of the wrong depth the last layer has another's name, which misleads the search.
    depths = [name for name in names if re.fullmatch(_DEPTH, name)]
    restarts = [start | {name: (n, _FITS)} for n in range(1, _DEEPEST + 1) for name in depths]
    for best in (start, *restarts[:_RESTARTS]):
        faults, before = misfits(best), math.inf
        while 0 < faults < before:
            before = faults
            for name in names:
                for size in range(1, _DEEPEST + 1) if name in depths else sizes:
                    changed = best | {name: (size, _FITS)}
                    if faults and (count := misfits(changed)) < faults:
                        best, faults = changed, count
        if not faults:
            return best
    return None


def values(guesses: Guesses) -> dict[str, Any]:
    return {name: value for name, (value, _) in guesses.items()}


def _parameters(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parts = inspect.signature(factory).parameters.values()
    except ValueError:  # compiled code may have no signature
        return []
    return [part for part in parts if part.kind not in (part.VAR_POSITIONAL, part.VAR_KEYWORD)]


def _settled(facts: Facts) -> dict[str, tuple[int, str]]:
    """By the pattern of their names, the arguments that follow from the data."""
    settled = {}
    if facts.target:
        kind = "classes" if facts.target.categorical else "targets"
        settled[_OUTPUTS] = facts.target.outputs, f"the number of {kind}"
    batch = facts.forms[0].batch if facts.forms else None
    first = next(iter((*batch.args, *batch.kwargs.values())), None) if batch else None
    if facts.is_text:
        settled[r".*vocab.*|(n|num)_?tokens?"] = 256, "a token per byte"
    elif isinstance(first, torch.Tensor) and first.ndim > 1:
        width = first.shape[-1] if first.ndim < 4 else first[0].numel()
        channels = first.shape[1] if first.ndim > 2 else 1
        settled[_INPUTS] = width, "the number of features"
        settled[r"in(put)?_?(channels|chans|ch)"] = channels, "the number of channels"
        if not first.is_floating_point():
            settled[r".*vocab.*"] = max(256, int(first.max()) + 1), "above the ids that were seen"
    return settled


def _looked_up(table: dict[str, Any], name: str, default: Any = None) -> Any:
    return next((v for k, v in table.items() if re.fullmatch(k, name, re.IGNORECASE)), default)
