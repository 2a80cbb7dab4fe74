"""YAML as nested Python values, with the place that each key came from.

PyYAML only parses. Values are built here, because its own follow YAML 1.1 (`1e-3` is text, `no`
is false) and it lets a repeated key win.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gradcli.errors import InputError
from gradcli.recipe import limits
from gradcli.recipe.decoding import excerpt, read_text
from gradcli.recipe.schema import SHORTHANDS, TEXT_KEYS

_QUOTED = 200
Key = tuple[Any, ...]

_PLAIN = "?"
_TAGS = {_PLAIN, *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map"))}
_NULL = ("", "~", "null", "Null", "NULL")
_CORE_SCHEMA: dict[str, Callable[[str], Any]] = {
    r"true|True|TRUE|false|False|FALSE": lambda text: text.lower() == "true",
    r"[-+]?[0-9]+": int,
    r"0o[0-7]+|0x[0-9a-fA-F]+": lambda text: int(text, 0),
    r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?": float,
    r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)": lambda text: float(text.replace(".", "")),
}
_SYNTAX_REMEDIES = {
    "'\\t'": "Indent with spaces, not tabs.",
    "alias": 'Put quotes around a value that starts with *, as in "*bias*".',
    "alphabetic or numeric": 'Put quotes around a value that starts with *, as in "*bias*".',
    "escape": "Use / in paths, or single quotes around a value with a backslash.",
    "another document": "A recipe is one document: remove the `---` between the parts.",
}


@dataclass(frozen=True)
class Origin:
    """Where a value was written, and the folder that its paths are relative to."""

    place: str
    folder: Path


class _Parser(yaml.BaseLoader):
    """Stops at the limits while it parses, before the time and the stack are spent."""

    def __init__(self, text: str, origin: Callable[[int], Origin]) -> None:
        super().__init__(text)
        self._origin = origin
        self._tally = limits.Tally(origin(1).place)
        self._levels = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        limits.check_depth(self._levels, self._origin(self.line + 1).place)
        self._tally.add(None)
        self._levels += 1
        node = super().compose_node(parent, index)
        self._levels -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            return _PLAIN
        return super().resolve(kind, value, implicit)


class Document:
    """The values of a recipe file, before they are checked."""

    def __init__(self, path: Path) -> None:
        folder = path.parent.absolute()
        self._origins: dict[Key, Origin] = {(): Origin(str(path), folder)}
        text = read_text(path, "utf-8", "Save the recipe as UTF-8.", limits.MOST_CHARACTERS + 2)
        limits.check_length(text, str(path))
        self.values = self._parse(text, (), lambda line: Origin(f"{path}, line {line}", folder))
        if not isinstance(self.values, dict):
            raise InputError(f"{path}: a recipe needs the sections `model:` and `data:`.")

    def origin(self, key: Key) -> Origin:
        """That of `key`, or of the nearest key that holds it."""
        return self._origins.get(key) or self.origin(key[:-1])

    def override(self, assignment: str) -> None:
        """Apply `KEY=VALUE`. A value is one scalar unless it opens with a bracket or a quote."""
        name, equals, text = assignment.partition("=")
        limits.check_length(assignment, f"override {excerpt(assignment, _QUOTED)}")
        if not equals:
            raise InputError(
                f"{excerpt(assignment, _QUOTED)}: an override is KEY=VALUE, such as data.limit=256."
            )
        key, origin = self._clear(name, assignment)
        if text.startswith(("[", "{", '"', "'")):
            self._set(key, self._parse(text, key, lambda line: origin))
        else:
            self._set(key, _scalar(text, key, origin.place))

    def assign(self, name: str, value: Any) -> None:
        """Give the dotted key `name` a Python value."""
        key, origin = self._clear(name, name)
        self._set(key, _plain(value, len(key), origin.place, limits.Tally(origin.place)))

    def _clear(self, name: str, written: str) -> tuple[Key, Origin]:
        key = tuple(name.strip().split("."))
        written = excerpt(written, _QUOTED)
        limits.check_depth(len(key), f"override {written}")
        if not all(key):
            raise InputError(f"{written}: a key is names joined by dots, such as data.limit.")
        self._origins = {k: v for k, v in self._origins.items() if k[: len(key)] != key}
        origin = Origin(f"override {written}", Path.cwd())
        for depth in range(1, len(key) + 1):
            self._origins.setdefault(key[:depth], origin)
        return key, origin

    def _set(self, key: Key, value: Any) -> None:
        section = self.values
        for depth, name in enumerate(key[:-1], 1):
            inner = section.get(name)
            if inner is None:
                inner = {}
            elif not isinstance(inner, dict):
                if key[:depth] not in SHORTHANDS:
                    raise InputError(
                        f"{self.origin(key).place}: {'.'.join(key[:depth])} holds a value, "
                        "not keys. Override it as a whole."
                    )
                inner = {SHORTHANDS[key[:depth]]: inner}
            section[name] = inner
            section = inner
        section[key[-1]] = value

    def _parse(self, text: str, key: Key, origin: Callable[[int], Origin]) -> Any:
        try:
            node = _Parser(text, origin).get_single_node()
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            cause = " ".join(part for part in (error.context, error.problem) if part)
            remedy = next(
                (remedy for sign, remedy in _SYNTAX_REMEDIES.items() if sign in cause),
                "Check the indentation, quotes and brackets up to here.",
            )
            if "\xa0" in text:
                remedy = "Replace the file's no-break spaces (U+00A0) with plain ones."
            place = origin(mark.line + 1 if mark else 1).place
            raise InputError(f"{place}: not valid YAML ({cause}). {remedy}") from None
        except yaml.reader.ReaderError as error:
            place = origin(text.count("\n", 0, error.position) + 1).place
            raise InputError(f"{place}: a control character. Remove it.") from None
        except InputError:
            raise
        except (ValueError, OverflowError):  # PyYAML passes on those of `chr` and `int`
            raise InputError(
                f"{origin(1).place}: not valid YAML (an escape or a directive is out of range). "
                f"{_SYNTAX_REMEDIES['escape']}"
            ) from None
        return node and _Builder(origin, self._origins).build(node, key)


class _Builder:
    """Builds the values of one YAML text, and records the origin of each key."""

    def __init__(self, origin: Callable[[int], Origin], origins: dict[Key, Origin]) -> None:
        self._origin, self._origins = origin, origins
        self._tally = limits.Tally(origin(1).place)

    def build(self, node: yaml.Node, key: Key, within: tuple[yaml.Node, ...] = ()) -> Any:
        place = self._origin(node.start_mark.line + 1).place
        if node.tag not in _TAGS:
            raise InputError(f"{place}: a recipe takes no tag such as {node.tag}. Remove it.")
        if node in within:
            raise InputError(f"{place}: an alias contains itself. Remove it.")
        limits.check_depth(max(len(within), len(key)), place)
        self._tally.add(node.value)
        within = (*within, node)
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node.value, key, place) if node.tag == _PLAIN else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*key, i), within) for i, item in enumerate(node.value)]
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for name_node, value_node in node.value:
            here = self._origin(name_node.start_mark.line + 1)
            if not isinstance(name_node, yaml.ScalarNode):
                raise InputError(f"{here.place}: a key must be a name. Remove the extra brackets.")
            name = self.build(name_node, ())
            name = name_node.value if key in TEXT_KEYS else name
            if name == "<<":
                bases = self.build(value_node, key, within)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise InputError(f"{here.place}: `<<` merges mappings only.")
                    merged |= {k: v for k, v in base.items() if k not in merged}
            elif name in own:
                raise InputError(f"{here.place}: the key {name!r} is repeated. Keep one of them.")
            else:
                self._origins[(*key, name)] = here
                own[name] = self.build(value_node, (*key, name), within)
        return merged | own


def _scalar(text: str, key: Key, place: str) -> Any:
    """An unquoted value. Names of files, columns and classes stay as written: `007`, `true`."""
    if key[:2] in TEXT_KEYS:
        return None if len(key) == 2 and text in _NULL else text
    if text in _NULL:
        return None
    for pattern, convert in _CORE_SCHEMA.items():
        if re.fullmatch(pattern, text):
            if len(text) > limits.MOST_DIGITS:
                raise InputError(
                    f"{place}: a number of over {limits.MOST_DIGITS} digits. If it is text, "
                    "put quotes around it."
                )
            return convert(text)
    return text


def _plain(value: Any, levels: int, place: str, tally: limits.Tally) -> Any:
    """A copy of a caller's value, in the types that YAML gives."""
    limits.check_depth(levels, place)
    tally.add(value)
    if isinstance(value, dict):
        return {name: _plain(item, levels + 1, place, tally) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, levels + 1, place, tally) for item in value]
    return str(value) if isinstance(value, Path) else value
