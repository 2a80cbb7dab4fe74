"""Finding a model's weights in a checkpoint as a trainer saved it, and loading them strictly."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradcli.errors import InputError, listing
from gradcli.loading.tensor_files import read_tensors


@dataclass
class _Reading:
    """One way to read a checkpoint as the model's state: a place in it, and a key prefix."""

    entry: str
    prefix: str
    state: dict[str, Any]
    compiled: bool
    outside: list[str]
    missing: list[str]
    unexpected: list[str]
    reshaped: list[str]

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.reshaped)

    def __str__(self) -> str:
        places = [
            f"the entry {self.entry}" if self.entry else "",
            f"the keys that start with {self.prefix!r}" if self.prefix else "",
        ]
        return ", ".join(filter(None, places)) or "the top level"


def load_checkpoint(model: nn.Module, path: Path, trust_pickle: bool) -> list[str]:
    """Load the weights in `path` into `model`, and return notes on what that took.

    The state dict may be nested (`state_dict`, `model`, beside optimizer state) and its keys
    prefixed (`module.`, `_orig_mod.`, a Lightning attribute). Exactly one set of weights in the
    file must fit the model in every key and shape; a tied weight may be stored once. A float64
    checkpoint makes the model float64.
    """
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    own = model.state_dict(keep_vars=True)
    readings = _readings(model, read_tensors(path, trust_pickle))
    if not readings:
        raise InputError(f"{path}: it holds no state dict. Save model.state_dict().")
    best = min(
        readings, key=lambda reading: (reading.faults > 0, len(reading.missing), reading.faults)
    )
    rivals = [other for other in readings if not other.faults and not _same(other, best)]
    if rivals:
        places = "; ".join(str(reading) for reading in [best, *rivals][:4])
        raise InputError(
            f"{path}: several sets of weights fit the model ({places}). "
            "Save the one you want in a file of its own."
        )
    notes = [f"{path.name}: took the weights from {best}."] if best.entry or best.prefix else []
    if best.compiled:
        notes.append(f"{path.name}: removed torch.compile's '_orig_mod.' from the keys.")
    if best.outside:
        notes.append(f"{path.name}: left out {listing(best.outside, 4)}, outside the model.")
    if not best.reshaped:
        _check_ties(best, own, path)
        if _narrows_double(best, own):
            model.double()
            notes.append(f"{path.name}: the weights are float64, so the model was made float64.")
        # Modules may translate keys of older versions, so theirs is the last word on what fits.
        best.missing, best.unexpected = model.load_state_dict(best.state, strict=False)
    if best.faults:
        raise mismatch(path, best.missing, best.unexpected, best.reshaped)
    return notes


def count_misfits(model: nn.Module, held: Any) -> int:
    """How many keys are missing, left over or of another shape, given what a checkpoint holds."""
    return min((reading.faults for reading in _readings(model, held)), default=0)


def stored_sizes(held: Any) -> set[int]:
    """The length of every axis of every weight among what a checkpoint holds."""
    values = [value for _, stored in _state_dicts(held) for value in stored.values()]
    return {size for value in values if isinstance(value, Tensor) for size in value.shape}


def mismatch(
    path: Path | str, missing: list[str], unexpected: list[str], reshaped: list[str]
) -> InputError:
    """The error for weights that do not fit their model."""
    kinds = {"Missing": missing, "Not in the model": unexpected, "Other shapes": reshaped}
    details = " ".join(f"{kind}: {listing(keys)}." for kind, keys in kinds.items() if keys)
    return InputError(
        f"{path}: the weights do not fit the model. {details} "
        "Build the model with the `args` that it was trained with."
    )


def _readings(model: nn.Module, held: Any) -> list[_Reading]:
    own = model.state_dict(keep_vars=True)
    optional = {name for name, _ in model.named_buffers(remove_duplicate=False)} - own.keys()
    return [
        _reading(entry, prefix, stored, own, optional)
        for entry, stored in _state_dicts(held)
        for prefix in _prefixes(stored, own)
    ]


def _plain(key: str) -> str:
    """`key` without the level that torch.compile adds, which may be at any depth."""
    return key.replace("_orig_mod.", "")


def _state_dicts(value: Any, entry: str = "", depth: int = 3) -> Iterator[tuple[str, Mapping]]:
    if isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, Mapping):
        if any(isinstance(key, str) and isinstance(part, Tensor) for key, part in value.items()):
            yield entry, value
        children = list(value.items())
    else:
        children = list(enumerate(value)) if isinstance(value, tuple | list) else []
    for key, child in children if depth else []:
        yield from _state_dicts(child, f"{entry}[{key!r}]", depth - 1)


def _prefixes(stored: Mapping, own: Mapping[str, Any]) -> list[str]:
    """The empty prefix, and those under which the most keys of the model are found."""
    names = set(map(_plain, own))
    counts = Counter(
        key[:cut]
        for key in map(_plain, map(str, stored))
        for cut in range(1, len(key))
        if key[cut - 1] == "." and key[cut:] in names
    )
    most = max(counts.values(), default=0)
    return ["", *(prefix for prefix, count in counts.items() if 2 * count >= most)]


def _reading(
    entry: str, prefix: str, stored: Mapping, own: Mapping[str, Any], optional: set[str]
) -> _Reading:
    names = {_plain(name): name for name in own}
    state: Any = OrderedDict()
    outside = []
    for key, value in stored.items():
        key = _plain(str(key))
        name = key.removeprefix(prefix)
        if not key.startswith(prefix):
            outside += [key] if isinstance(value, Tensor) else []
        elif name in names or (isinstance(value, Tensor) and name not in optional):
            state[names.get(name, name)] = value
    versions = getattr(stored, "_metadata", {})
    state._metadata = {
        _plain(f"{key}.").removeprefix(prefix)[:-1]: version
        for key, version in versions.items()
        if _plain(f"{key}.").startswith(prefix)
    }
    by_identity = {id(own[name]): value for name, value in state.items() if name in own}
    for name, tensor in own.items():
        if isinstance(tensor, Tensor) and id(tensor) in by_identity:
            state.setdefault(name, by_identity[id(tensor)])
    reshaped = [
        f"{name} {_shape(state[name])} for the model's {_shape(tensor)}"
        for name, tensor in own.items()
        if name in state and isinstance(tensor, Tensor) and not is_lazy(tensor)
        if _shape(state[name]) != _shape(tensor)
    ]
    missing = [name for name in own if name not in state]
    unexpected = [name for name in state if name not in own]
    compiled = any(_plain(key) != key for key in map(str, stored))
    return _Reading(entry, prefix, state, compiled, outside, missing, unexpected, reshaped)


def _shape(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__


def _equal(first: Any, second: Any) -> bool:
    if first is second or not isinstance(first, Tensor):
        return True
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _same(first: _Reading, second: _Reading) -> bool:
    return all(_equal(value, second.state[name]) for name, value in first.state.items())


def _check_ties(reading: _Reading, own: Mapping[str, Any], path: Path) -> None:
    first_names: dict[int, str] = {}
    for name in filter(reading.state.__contains__, own):
        first = first_names.setdefault(id(own[name]), name)
        if not _equal(reading.state[first], reading.state[name]):
            raise InputError(
                f"{path}: {first} and {name} differ, but the model ties them. "
                "Build the model with the `args` that it was trained with."
            )


def _narrows_double(reading: _Reading, own: Mapping[str, Any]) -> bool:
    return any(
        isinstance(own.get(name), nn.Parameter) and value.dtype == torch.float64 != own[name].dtype
        for name, value in reading.state.items()
    )
