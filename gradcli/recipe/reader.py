"""From a recipe file and its overrides to a `Recipe`, or to one message about the first fault."""

import difflib
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from gradcli.errors import InputError, suggestion
from gradcli.recipe.decoding import user_path
from gradcli.recipe.document import Document, Key
from gradcli.recipe.references import Reference
from gradcli.recipe.schema import (
    CHECKPOINT_KEY,
    CODE_KEYS,
    HUB_KEYS,
    IMAGES_KEY,
    PATH_KEYS,
    SECTIONS,
    KeyFault,
    Recipe,
)

Overrides = Sequence[str | Mapping[str, Any]]
"""`KEY=VALUE` strings, or mappings of dotted keys to Python values. The last one wins."""


def read_recipe(path: str | Path, overrides: Overrides = ()) -> Recipe:
    """Read and check a recipe, and check that the files it names exist."""
    path = user_path(path)
    if not os.path.exists(path):
        raise InputError(
            f"{path}: no such recipe. Give the path of a recipe file, or write one with "
            "`gradcli init`."
        )
    document = Document(path)
    for override in overrides:
        if isinstance(override, str):
            document.override(override)
        else:
            for name, value in override.items():
                document.assign(name, value)
    needed = _locate(document)
    try:
        recipe = Recipe.model_validate(document.values)
    except ValidationError as error:
        # A mistyped key also leaves the right one missing; the typing slip is the cause.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise InputError(_message(document, first)) from None
    for key, file in needed.items():
        _check_exists(file, _place(document, key), key)
    return recipe


def _place(document: Document, key: Key) -> str:
    return f"{document.origin(key).place}: {'.'.join(map(str, key))}"


def _locate(document: Document) -> dict[Key, Path]:
    """Turn names of files and code into absolute paths and references; return what must exist."""
    needed: dict[Key, Path] = {}
    for key in (*PATH_KEYS, *CODE_KEYS, *HUB_KEYS):
        section = document.values.get(key[0])
        if not isinstance(section, dict) or not isinstance(text := section.get(key[1]), str):
            continue
        if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
            raise InputError(f"{_place(document, key)}: no name holds such a character. Remove it.")
        folder = document.origin(key).folder
        path = folder / os.path.expanduser(text)
        if key in CODE_KEYS or key == ("data", "tokenizer"):
            reference = Reference.parse(text, folder, _place(document, key))
            if reference:
                section[key[1]] = reference
                if reference.file:
                    needed[key] = reference.file
                continue
        if key in HUB_KEYS:
            if text != "bytes" and (os.path.isdir(path) or text.startswith((".", "/", "~"))):
                needed[key] = path
                section[key[1]] = str(path)
        elif key not in CODE_KEYS:
            needed[key] = section[key[1]] = path
    return needed


def _check_exists(path: Path, place: str, key: Key) -> None:
    folder = key == IMAGES_KEY or (key in HUB_KEYS and path.suffix != ".py")
    kind = "folder" if folder else "file"
    if not os.path.exists(path):
        siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        near = difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.75)
        remedy = (
            f"Did you mean {near[0]!r}?"
            if near
            else "Paths are relative to the recipe, or in an override to the working directory."
        )
        raise InputError(f"{place}: there is no {kind} {path}. {remedy}")
    if path.is_dir() != folder and key != CHECKPOINT_KEY:
        raise InputError(f"{place}: {path} is not a {kind}. Name a {kind}.")


def _message(document: Document, fault: Mapping[str, Any]) -> str:
    location, kind = tuple(fault["loc"]), fault["type"]
    depth = 1 if len(location) > 1 and location[:1] in SECTIONS else 0
    key, fields = location[: depth + 1], SECTIONS[location[:depth]].by_key()
    if kind == "value_error":
        error = fault["ctx"]["error"]
        key = (*key, error.key) if isinstance(error, KeyFault) else key
        return f"{_place(document, key)}: {error}"
    place = _place(document, key)
    if kind in ("extra_forbidden", "invalid_key"):
        return f"{place}: unknown key. {_nearest_key(key)}"
    if kind == "missing":
        return f"{place}: missing. A recipe needs the sections `model:` and `data:`."
    value = document.values
    for name in key:
        value = value[name] if isinstance(value, dict) else value
    shown = reprlib.repr(value)
    if key in SECTIONS:
        source = next(iter(SECTIONS[key].by_key()))
        return f"{place}: expected keys, got {shown}. Write, say, `{key[0]}: {{{source}: ...}}`."
    field = fields[key[-1]]
    if field.description:
        return f"{place}: expected {field.description}, got {shown}."
    choices = field.annotation
    if get_origin(choices) is not Literal:
        choices = get_args(choices)[0]
    return f"{place}: {shown} is not a choice. {suggestion(str(value), get_args(choices))}"


def _nearest_key(key: Key) -> str:
    """Point to the section that has this very key, or else to its own section's nearest."""
    name = str(key[-1])
    homes = [(*home, name) for home, section in SECTIONS.items() if name in section.by_key()]
    if len(homes) == 1:
        return f"Did you mean {'.'.join(homes[0])!r}?"
    return suggestion(name.lower(), SECTIONS[key[:-1]].by_key())
