"""Class labels as indices, and whether they fit the model's outputs."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from gradcli.errors import InputError, listing, suggestion
from gradcli.loading.series import natural
from gradcli.loading.sources.request import Request

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?")
_ORDER = "Set data.classes to the labels in the order of the outputs, or to {LABEL: INDEX}."


class Labels:
    """Indices come from `classes`, the model's own labels, the numbers written, or sorted order.

    Args:
        labels: Each sample's label, as written.
        place: Where a sample's label was written, by the sample's position.
        folders: Whether the labels name folders. Their numbers are then names, not indices.

    Attributes:
        target: Each sample's class index.
        classes: The name of each index; None if the labels are the indices.
    """

    def __init__(
        self,
        labels: Sequence[str],
        place: Callable[[int], str],
        request: Request,
        folders: bool = False,
    ) -> None:
        self._place = lambda label: place(labels.index(label))
        self._path = request.path
        self._written = {label: clean(label) for label in dict.fromkeys(labels)}
        self._ignored = request.loss.args.get("ignore_index", -100)
        self._guessed = False
        self.classes: list[str] | None = None
        for label, name in self._written.items():
            if not name:
                raise InputError(f"{self._place(label)}: no label. Add one or remove the row.")
        self._index = self._choose(request, folders)
        target = torch.from_numpy(np.fromiter(map(self._index.get, labels), np.int64, len(labels)))
        self.target = target.double() if request.loss.name == "bce" else target

    def check(self, count: int) -> None:
        """Raise `InputError` unless the labels can stand for `count` outputs."""
        if self.classes is None:
            for label, index in self._index.items():
                if not 0 <= index < count and index != self._ignored:
                    found = sorted(set(self._index.values()))
                    raise InputError(
                        f"{self._place(label)}: label {index} is out of range for a model with "
                        f"{count} classes (0 to {count - 1}); the labels are "
                        f"{listing(found, 20)}. {_ORDER}"
                    )
        elif len(self.classes) > count and not self._guessed:
            raise InputError(
                f"{self._path}: the class {self.classes[-1]!r} has index {len(self.classes) - 1}, "
                f"but the model has {count} classes. {_ORDER}"
            )
        elif len(self.classes) != count and self._guessed:
            raise InputError(
                f"{self._path}: {len(self.classes)} classes ({listing(self.classes, 12)}) for a "
                f"model with {count}, so their indices would be a guess. {_ORDER}"
            )

    def _choose(self, request: Request, folders: bool) -> dict[str, int]:
        names = set(self._written.values())
        numbers = {name: whole_number(name) for name in names}
        numbered = None not in numbers.values()
        own = request.model.labels or []
        classes: Sequence[str] | Mapping[str, int]
        if request.data.classes:
            origin, classes = "data.classes", request.data.classes
        elif own and (not numbered or names <= set(own)):
            origin, classes = "the model's labels", own
        elif numbered and not folders:
            return {label: numbers[name] or 0 for label, name in self._written.items()}
        else:
            origin, classes, self._guessed = "sorted order", sorted(names), True
            if folders and classes != sorted(classes, key=natural):
                raise InputError(
                    f"{self._path}: torchvision orders these folders {listing(classes)}, and timm "
                    f"{listing(sorted(classes, key=natural))}. {_ORDER}"
                )
        pairs = list(
            classes.items() if isinstance(classes, Mapping) else zip(classes, range(len(classes)))
        )
        named = {i: name for name, i in reversed(pairs)}
        self.classes = [named.get(i, str(i)) for i in range(max(named) + 1)]
        index = self._look_up(pairs, origin)
        shown = [
            f"{self._written[label]} = {index[label]}"
            for label in sorted(index, key=index.__getitem__)
        ]
        request.notes.append(
            f"Class indices, from {origin}: {listing(list(dict.fromkeys(shown)), 20)}."
        )
        return index

    def _look_up(self, classes: list[tuple[str, int]], origin: str) -> dict[str, int]:
        """Match exactly, or else as a number, without case, or as one of `tench, Tinca tinca`."""
        exact: dict[str, set[int]] = {}
        loose: dict[Any, set[int]] = {}
        for written, i in classes:
            name = clean(written)
            exact.setdefault(name, set()).add(i)
            for alias in (name, *name.split(", ")):
                loose.setdefault(_loose(alias), set()).add(i)
        index: dict[str, int] = {}
        for label, name in self._written.items():
            found = exact.get(name) or loose.get(_loose(name), set())
            if len(found) != 1:
                fault = "matches several of" if found else "is not in"
                raise InputError(
                    f"{self._place(label)}: the label {name!r} {fault} {origin}. "
                    f"{suggestion(name, exact)} {_ORDER}"
                )
            (index[label],) = found
        return index


def is_number(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label.strip()))


def whole_number(label: str) -> int | None:
    """The label's value if it is a whole number, also one written `3.0` or `3.000e+00`."""
    if not is_number(label):
        return None
    value = Decimal(label.replace(",", "."))
    return int(value) if abs(value) < 2**63 and value == int(value) else None


def clean(label: str) -> str:
    return unicodedata.normalize("NFC", label.strip())


def _loose(name: str) -> int | str:
    number = whole_number(name)
    return name.casefold().replace("_", " ") if number is None else number
