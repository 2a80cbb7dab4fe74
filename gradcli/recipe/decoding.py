"""The place and the text of a user's file."""

import os
from pathlib import Path

from gradcli.errors import InputError


def user_path(given: str | Path) -> Path:
    """`given` with `~` expanded. Unlike `Path.expanduser`, this takes `~notes.csv` as a name."""
    return Path(os.path.expanduser(given))


def read_text(path: Path, encoding: str, remedy: str, most: int = -1) -> str:
    """Decode `path`, less its byte-order mark, with every kind of line end as a line feed.

    No more than `most` characters are read.
    """
    try:
        with path.open(encoding=encoding) as file:
            text = file.read(most)
    except OSError as error:
        raise InputError(f"{path}: cannot read this file ({error.strerror}).") from None
    except UnicodeError:
        raise InputError(f"{path}: this is not text in the encoding {encoding}. {remedy}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path}, line {line}: a NUL character, so this is not plain text in the encoding "
            f"{encoding}. {remedy}"
        )
    return text.removeprefix("\ufeff")


def excerpt(text: str, most: int) -> str:
    """`text` cut to `most` characters, to quote it back to the user."""
    return text if len(text) <= most else f"{text[: most - 3]}..."
