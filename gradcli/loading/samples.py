"""The one view of a dataset that the engine has, whatever its source."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Batch:
    """Collated samples. The model is called as `model(*args, **kwargs)`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any
    size: int


class Samples(ABC):
    """Samples that can be read in any order, by their position in the whole dataset.

    Attributes:
        lengths: Each sample's token count, where known without reading it. Samples of like
            length are then batched together.
        classes: The name of each class index, where the data names its classes.
        features: The name of each input feature, where the data has columns.
        collates_copies: Whether a batch's tensors are its own. If not, the engine copies them.
    """

    lengths: np.ndarray | None = None
    classes: Sequence[str] | None = None
    features: Sequence[str] | None = None
    collates_copies = False

    @abstractmethod
    def __len__(self) -> int: ...

    def read(self, positions: Sequence[int], seed: int) -> list[Any]:
        """One item per position, for `collate`. An item depends on its position and `seed` alone.

        A source that is held in memory needs no more than the position itself.
        """
        return list(positions)

    @abstractmethod
    def collate(self, items: Sequence[Any]) -> Batch:
        """Join any selection of items from `read`."""

    def extents(self, items: Sequence[Any]) -> Sequence[int] | None:
        """A measure of each item's size: where they differ, `collate` may have padded.

        None if all samples of this source have one shape.
        """
        return None if self.lengths is None else self.lengths[list(items)].tolist()

    def describe(self, positions: Sequence[int]) -> Mapping[str, Sequence[Any]]:
        """The `id` and `tokens` columns for these positions, where the source has them."""
        return {}

    def original(self, position: int) -> np.ndarray | str | None:
        """The sample as a person would see it, where the source keeps that: pixels, or text."""
        return None

    def check_outputs(self, count: int) -> None:
        """Raise `InputError` if the class labels cannot be matched to `count` model outputs."""
        return None
