"""What a pass over the data accumulates, in a shape that can be merged across ranks and saved.

To write a pass, hand `Engine.fold` or `Engine.fold_gradients` a tally and a function that adds one
batch to it. The function may be given only some of the batches, because other ranks have the rest
or an earlier run has done them, so everything that it learns must go into the tally. When `fold`
returns, the tally covers all the samples on every rank. Merging replaces attributes, so read them
afresh afterwards.

`Totals` and `Rows` serve most passes. Any other class names the attributes that it accumulates.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradcli import ranks


class Tally:
    """Names the attributes that accumulate. Each may be a dict of such values, or of tallies.

    Attributes:
        SUMS: Numbers, arrays and tensors that add, and lists that join in no fixed order.
        MAXIMA: Numbers, arrays, tensors and text of which the largest counts, and sets that unite.
    """

    SUMS: ClassVar[tuple[str, ...]] = ()
    MAXIMA: ClassVar[tuple[str, ...]] = ()

    def before_merging(self) -> None:
        """Called on all ranks at once, for a tally whose sums do not add as they stand."""


Tallies = Tally | Mapping[Any, "Tallies"]


class Totals(Tally):
    """Sums by name, for a pass that needs no class of its own."""

    SUMS = ("sums",)

    def __init__(self) -> None:
        self.sums: dict[Any, Any] = {}

    def add(self, name: Any, value: Any) -> None:
        """Add a number, a list, or an array or tensor that is not used afterwards."""
        if name in self.sums:
            self.sums[name] += value
        else:
            self.sums[name] = value


class Rows(Tally):
    """Columns with a row for each of the sorted `positions`, filled in any order."""

    SUMS: ClassVar[tuple[str, ...]] = ("columns",)

    def __init__(self, positions: np.ndarray) -> None:
        self.positions = positions
        self.columns: dict[str, np.ndarray] = {}

    def put(self, positions: Sequence[int], columns: Mapping[str, Tensor]) -> None:
        """Store a batch's rows, with floating-point numbers in float64."""
        places = np.searchsorted(self.positions, positions)
        for name, tensor in columns.items():
            values = (tensor.double() if tensor.is_floating_point() else tensor).cpu().numpy()
            if name not in self.columns:
                shape = len(self.positions), *values.shape[1:]
                self.columns[name] = np.zeros(shape, values.dtype)
            self.columns[name][places] = values


_Path = tuple[Any, ...]
State = dict[_Path, tuple[str, Any]]
"""For the way to each accumulated value: `SUM` or `MAX`, and the value."""


def held_by(part: Any, path: _Path = (), how: str = "SUM") -> State:
    """The values that some tallies hold. They are not copied."""
    if isinstance(part, Tally):
        kinds = dict.fromkeys(part.SUMS, "SUM") | dict.fromkeys(part.MAXIMA, "MAX")
        inner = [(name, getattr(part, name), kind) for name, kind in kinds.items()]
    elif isinstance(part, Mapping):
        inner = [(key, value, how) for key, value in part.items()]
    else:
        return {} if part is None else {path: (how, part)}
    return {
        way: entry
        for key, value, kind in inner
        for way, entry in held_by(value, (*path, key), kind).items()
    }


def restore(tallies: Tallies, state: State) -> None:
    """Put these values in place of the tallies' own."""
    for (*way, last), (_, value) in state.items():
        part: Any = tallies
        for key in way:
            part = getattr(part, key) if isinstance(part, Tally) else part.setdefault(key, {})
        (vars(part) if isinstance(part, Tally) else part)[last] = value


def clear_sums(tallies: Tallies) -> None:
    """Forget sums from earlier passes, which only one rank may bring to the next merge."""

    def cleared(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.zeros_like(value)
        return value.zero_() if isinstance(value, Tensor) else type(value)()

    sums = {path: value for path, (how, value) in held_by(tallies).items() if how == "SUM"}
    restore(tallies, {path: ("SUM", cleared(value)) for path, value in sums.items()})


class _Block(NamedTuple):
    """Stands for an array or tensor, which is combined in place instead of being sent to all."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    home: str


def _block(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _Block(value.shape, torch.from_numpy(np.asarray(value)).dtype, "numpy")
    if isinstance(value, Tensor):
        return _Block(tuple(value.shape), value.dtype, value.device.type)
    return value


def _prepare(part: Any) -> None:
    if isinstance(part, Tally):
        part.before_merging()
        part = {name: getattr(part, name) for name in part.SUMS}
    for value in part.values() if isinstance(part, Mapping) else ():
        _prepare(value)


def _joined(how: str, first: Any, second: Any) -> Any:
    if isinstance(first, set):
        return first | second
    return first + second if how == "SUM" else max(first, second)


def merge(tallies: Tallies, label: str, device: torch.device) -> None:
    """Give every rank the tallies of all, with floating-point sums in float64."""
    _prepare(tallies)
    own = held_by(tallies)
    outlines = ranks.exchanged(label, {path: (how, _block(v)) for path, (how, v) in own.items()})
    for path, (how, first) in reduce(lambda a, b: a | b, outlines).items():
        values = [outline[path][1] for outline in outlines if path in outline]
        if isinstance(first, _Block):
            ranks.require_alike(f"the shape of {path[-1]}", [block.shape for block in values])
            value = _combined(own.pop(path, (how, None))[1], how, first, device)
        else:
            value = reduce(partial(_joined, how), values)
        restore(tallies, {path: (how, value)})


def _combined(own: Any, how: str, block: _Block, device: torch.device) -> Any:
    floating = block.dtype.is_floating_point
    dtype = torch.float64 if floating else torch.int64
    place = device if block.home == "cuda" else "cpu"
    if own is None:
        least = (
            -torch.inf if floating else torch.iinfo(block.dtype).min if block.dtype.is_signed else 0
        )
        tensor = torch.full(block.shape, 0 if how == "SUM" else least, dtype=dtype, device=place)
    else:
        tensor = torch.as_tensor(own, dtype=dtype, device=place).contiguous()
    ranks.combine(tensor, how)
    tensor = tensor if floating else tensor.to(block.dtype)
    return tensor.numpy() if block.home == "numpy" else tensor
