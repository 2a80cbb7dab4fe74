"""A recipe as it is being written: values, the reasons for them, and their YAML."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import yaml

from gradcli.recipe.decoding import excerpt, user_path

_HEADER = "# Written by gradcli init. Check each guess. Paths are relative to this file."
_PLAIN = re.compile(r"(?!(?i:true|false|null|yes|no|on|off)$)([A-Za-z_/]|\.+/)[\w./-]*(:[\w.]+)?")
_SECTIONS = ("model", "data", "loss", "params", "batch_size", "device")
_WIDTH = 80


class Draft:
    """Keys are dotted, as in an override. `folder` is where the recipe will be."""

    def __init__(self, folder: Path) -> None:
        self.values: dict[str, Any] = {}
        self.warnings: list[str] = []
        self._folder = folder
        self._comments: dict[str, str] = {}
        self._guessed: set[str] = set()
        self._offers: dict[str, Any] = {}

    def state(self, key: str, value: Any, comment: str = "") -> None:
        self.values[key], self._comments[key] = value, comment

    def guess(self, key: str, value: Any, reason: str) -> None:
        self.state(key, value, reason)
        self._guessed.add(key)

    def offer(self, key: str, value: Any, comment: str) -> None:
        """Show a key that is not set, as a comment."""
        if key not in self.values:
            self._offers[key], self._comments[key] = value, comment

    def path(self, given: str | Path) -> str:
        """A path from the command line, as the recipe must spell it."""
        path = user_path(given)
        if path.is_absolute():
            return path.as_posix()
        inside = self._folder.resolve() == Path.cwd().resolve()
        relative = Path(path if inside else os.path.relpath(path, self._folder.resolve()))
        return f"./{relative.as_posix()}" if str(relative).startswith("~") else relative.as_posix()

    def guesses(self) -> list[str]:
        return [
            f"{key}: {excerpt(_written(value), 60)} ({self._comments[key]})"
            for key, value in self.values.items()
            if key in self._guessed
        ]

    def text(self) -> str:
        entries = self.values | self._offers
        lines, opened = [_HEADER], set()
        for key in sorted(entries, key=self._rank):
            *sections, name = key.split(".")
            for depth, section in enumerate(sections):
                if (depth, section) not in opened:
                    opened.add((depth, section))
                    lines.append(f"{'  ' * depth}{section}:")
            lines += self._lines(key, "  " * len(sections), name, entries[key])
        return "".join(f"{line}\n" for line in lines)

    def _rank(self, key: str) -> tuple[int, bool, int]:
        return _SECTIONS.index(key.split(".")[0]), key in self._offers, key.count(".")

    def _lines(self, key: str, indent: str, name: str, value: Any) -> list[str]:
        opening = f"{indent}{'# ' if key in self._offers else ''}{name}:"
        line, rest = f"{opening} {_written(value)}", []
        if len(line) > _WIDTH and isinstance(value, list):
            line, rest = opening, [f"{indent}  - {_written(item)}" for item in value]
        elif len(line) > _WIDTH and isinstance(value, dict):
            line, rest = opening, [f"{indent}  {_written(k)}: {v}" for k, v in value.items()]
        comment = ("guess: " if key in self._guessed else "") + self._comments[key]
        comment = "".join(c if c.isprintable() else " " for c in comment)
        return [f"{line:<32}  # {comment}" if comment else line, *rest]


def _written(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_written(k)}: {_written(v)}' for k, v in value.items())}}}"
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN.fullmatch(value):
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).strip()
