"""What a look at the data shows, for the guesses about the model and the loss."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from gradcli.loading.samples import Batch
from gradcli.loading.sources.labels import clean, is_number, whole_number

TRIAL_SIZE = 3


@dataclass(frozen=True)
class Target:
    """The kind of a dataset's targets.

    Attributes:
        labels: The distinct values in order, if they are names or whole numbers.
        width: How many values a sample has.
        categorical: Whether the values look more like classes than like quantities.
    """

    labels: list[str] | None
    width: int = 1
    categorical: bool = False

    @classmethod
    def of_cells(cls, cells: Iterable[str]) -> Self:
        written = list(cells)
        distinct = {clean(cell) for cell in set(written)} - {""}
        if 2 * sum(map(is_number, distinct)) <= len(distinct):
            return cls(sorted(distinct), categorical=True)
        values = {whole_number(cell) for cell in distinct if is_number(cell)}
        numbers = sorted(value for value in values if value is not None)
        if None in values:
            return cls(None)
        indices = numbers[0] in (0, 1) and numbers[-1] <= len(numbers)
        few = len(numbers) <= min(10, len(written) / 4)
        return cls(list(map(str, numbers)), categorical=indices or few)

    @classmethod
    def of_tensor(cls, target: Tensor) -> Self:
        width, values = target[0].numel(), target.unique().tolist()
        if not target.is_floating_point():
            return cls([str(int(value)) for value in values if value != -100], width, True)
        return cls(["0", "1"] if set(values) <= {0, 1} else None, width)

    @property
    def outputs(self) -> int:
        """How many outputs a model for these targets would have."""
        if not (self.categorical and self.labels):
            return self.width
        last = whole_number(self.labels[-1]) if self.labels[0] == "0" else None
        return max(len(self.labels), (last or 0) + 1)


@dataclass(frozen=True)
class Form:
    """One way to hand the data to a model: the `data` keys that give it, and a batch like it."""

    keys: dict[str, Any]
    batch: Batch

    @classmethod
    def of_shape(
        cls, sizes: Iterable[int], dtype: torch.dtype = torch.float32, **keys: Any
    ) -> Self:
        ones = torch.ones(TRIAL_SIZE, *sizes, dtype=dtype)
        return cls(keys, Batch((ones,), {}, None, TRIAL_SIZE))


@dataclass
class Facts:
    """`target` is None for plain text. `forms` has the likeliest first."""

    count: int
    target: Target | None
    forms: list[Form] = field(default_factory=list)
    is_text: bool = False

    @classmethod
    def of_text(cls, count: int, target: Target | None) -> Self:
        return cls(count, target, [Form.of_shape([8], torch.int64)], is_text=True)
