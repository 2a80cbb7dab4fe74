"""How large a recipe, or one override, may be. Each limit is far above real use."""

from gradcli.errors import InputError

MOST_CHARACTERS = 1_000_000
MOST_VALUES = 100_000
MOST_LEVELS = 50
MOST_DIGITS = 400

_REMEDY = "Keep data in a file of its own, and read it in a factory."


def check_length(text: str, place: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise InputError(
            f"{place}: too large; the limit is {MOST_CHARACTERS:,} characters. {_REMEDY}"
        )


def check_depth(levels: int, place: str) -> None:
    if levels > MOST_LEVELS:
        raise InputError(
            f"{place}: nested too deeply; the limit is {MOST_LEVELS} levels. Flatten it."
        )


class Tally:
    """Counts values as they are built, so that an alias counts each time it is used."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._values = self._characters = 0

    def add(self, value: object) -> None:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
            raise InputError(
                f"{self._place}: too large once any aliases are expanded; the limits are "
                f"{MOST_VALUES:,} values and {MOST_CHARACTERS:,} characters. {_REMEDY}"
            )
