"""Checks on the arguments of public functions."""

import re
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from gradcli.errors import InputError, suggestion

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse a `value` that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name}: got {value!r}. Give a whole number of at least {least}.")


def require_fraction(name: str, value: object) -> None:
    """Refuse a `value` that is not a number between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name}: got {value!r}. Give a number between 0 and 1, such as 0.01.")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Refuse a `value` that is not among `choices`."""
    if value not in choices:
        raise InputError(f"{name}: {value!r} is not known. {suggestion(str(value), choices)}")


def listed(name: str, given: Any) -> list[Any]:
    """One value, or several, as a list that is not empty."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    values = list(given) if several else [given]
    if not values:
        raise InputError(f"{name}: the list is empty. Give at least one value.")
    return values


def parsed_size(given: int | float | str) -> int:
    """Bytes, from a number or from text such as `512MB`, `1.5G` or `2 GiB`."""
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*([kmgt]?)(i?)b?\s*", str(given).lower())
    size = float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]] if match else 0
    if not 1_000_000 <= size < 1e20:
        raise InputError(f"memory: got {given!r}. Give a size of 1MB or more, such as 4GB.")
    return int(size)
