"""A terminal on which users' text stays text."""

import os
import re
from contextlib import suppress
from typing import TextIO

from rich.console import Console

# Control characters, line separators, the marks that reverse the direction of text, and the
# surrogates that stand for undecodable bytes in file names.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    r"""`text` with each character that a terminal would act on spelled out, as in `\x1b`."""
    return _UNPRINTABLE.sub(
        lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text
    )


def encodable(text: str) -> str:
    """`text` with the surrogates of an undecodable file name spelled out, so that it is UTF-8."""
    return text.encode("utf-8", "backslashreplace").decode()


class PlainConsole(Console):
    """A console without markup, which styles its output only if `file` really is a terminal."""

    def __init__(self, file: TextIO, quiet: bool = False) -> None:
        super().__init__(
            file=file,
            force_terminal=file.isatty(),
            markup=False,
            emoji=False,
            highlight=False,
            quiet=quiet,
        )
        if "COLUMNS" not in os.environ:  # Rich would measure descriptors 0 to 2, not `file`
            with suppress(OSError):
                self.width = os.get_terminal_size(file.fileno()).columns or self.width

    def say(self, text: str, style: str | None = None) -> None:
        """Print a message: wrapped between words on a terminal, and unbroken elsewhere."""
        self.print(printable(text, keep="\n"), style=style, soft_wrap=not self.is_terminal)

    def on_broken_pipe(self) -> None:
        """Once the reader has gone, discard the rest, also what Python flushes on exit."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())
        self.quiet = True
