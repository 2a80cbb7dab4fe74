"""The errors that reach users as one short message, and helpers for wording them."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """A bad command, recipe or input (exit 2). The message gives place, cause and remedy."""


class RunError(RuntimeError):
    """The inputs were in order but the analysis has no answer to give (exit 1)."""


class Recoverable(Exception):
    """Not a fault, but a signal that a caller handles. All ranks of a job raise it together."""


def counted(count: int, noun: str) -> str:
    """Such as "1 sample" or "1,024 samples"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_bytes(size: float) -> str:
    """Such as `3.2 GB`."""
    power = min(max(0, (len(str(int(size))) - 1) // 3), 5)
    return f"{size / 1000**power:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"


def suggestion(word: str, valid: Iterable[str]) -> str:
    """A sentence that names the valid word nearest to `word`, or lists them if none is near."""
    words = list(valid)
    near = difflib.get_close_matches(word, words, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from: {listing(words, 20)}."


def listing(items: Sequence[object], most: int = 8) -> str:
    """The first few of `items`, with a count of the rest."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"
