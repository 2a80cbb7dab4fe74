"""The record of a run: all that it takes to repeat it."""

import json
import math
import platform
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradcli.loading.series import find_checkpoints
from gradcli.recipe import Recipe
from gradcli.recipe.references import Reference
from gradcli.recipe.schema import Section, SourcedSection

if TYPE_CHECKING:
    from gradcli.loading.problem import Problem

_LIBRARIES = ("torch", "numpy", "pandas", "transformers", "peft", "timm", "torchvision")
_SECRETS = ("token", "use_auth_token")


def record_beside(path: Path) -> Path:
    """Where the record of the table in `path` goes."""
    return path.with_name(f"{path.name}.record.json")


def record_text(problem: "Problem", command: str, options: Mapping[str, Any]) -> str:
    """JSON with the resolved recipe, the command and its options, the seed and the versions.

    `options` holds the command's own options, and any settings that override the problem's.
    """
    settings = {**vars(problem.settings), **options}
    del settings["progress"]
    if settings["checkpoints"] is not None:
        settings["checkpoints"] = list(find_checkpoints(settings["checkpoints"]).values())
    libraries = [name for name in _LIBRARIES if name in sys.modules]
    record = {
        "command": command,
        "options": settings | {"trust_pickle": problem.trust_pickle},
        "recipe": problem.recipe and _resolved(problem.recipe, problem.loss.name, settings),
        "seed": settings["seed"],
        "versions": {
            "gradcli": version("gradcli"),
            "python": platform.python_version(),
            **{name: sys.modules[name].__version__ for name in libraries},
        },
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    return json.dumps(_plain(record), indent=2) + "\n"


def _resolved(recipe: Recipe, loss: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe with the options applied, in a form that is a recipe again."""
    keys = _plain(recipe) | {key: settings[key] for key in ("batch_size", "device", "seed")}
    keys["dtype"] = settings["dtype"] and str(settings["dtype"]).removeprefix("torch.")
    keys["params"] = settings["params"]
    keys["loss"] = keys.get("loss", loss)
    keys["model"]["mode"] = settings["mode"]
    keys["data"]["limit"] = settings["limit"]
    if settings["checkpoints"] is not None:
        keys["model"].pop("checkpoint", None)
    return keys


def _plain(value: Any) -> Any:
    """`value` as JSON can hold it. A hub's access token is left out."""
    if isinstance(value, Reference):
        return f"{value.file or value.module}:{value.name}"
    if isinstance(value, Section):
        fields = {field.alias or name: name for name, field in type(value).model_fields.items()}
        given = value.model_fields_set if isinstance(value, SourcedSection) else fields.values()
        pairs = ((key, getattr(value, name)) for key, name in fields.items() if name in given)
        return {key: _plain(part) for key, part in pairs if part is not None}
    if isinstance(value, Mapping):
        return {str(key): _plain(part) for key, part in value.items() if key not in _SECRETS}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else str(value)
