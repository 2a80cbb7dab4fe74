"""From a recipe to a `Problem`. torch is imported only once the recipe has been found sound."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from gradcli.errors import InputError
from gradcli.loading.series import find_checkpoints
from gradcli.recipe import Overrides, Recipe, read_recipe

if TYPE_CHECKING:
    from gradcli.loading.problem import Options, Problem


def load(
    recipe: str | Path | Recipe = "recipe.yaml",
    *assignments: str | Overrides | Mapping[str, Any],
    overrides: Overrides | Mapping[str, Any] = (),
    trust_pickle: bool = False,
    **options: Unpack[Options],
) -> Problem:
    """Build the model, data and loss of a recipe. This runs the Python code that it names.

    Args:
        recipe: A recipe file, or a recipe that has been read.
        *assignments: Overrides of recipe keys: `"data.limit=256"`, a list of such strings, or a
            mapping such as `{"data.limit": 256}`. Paths are relative to the working directory.
        overrides: The same, as a keyword.
        trust_pickle: Let checkpoints and tensor files run code as they load.
        **options: Settings that win over the recipe's; see `Options`.
    """
    changes = [
        change
        for given in (*assignments, overrides)
        for change in ([given] if isinstance(given, str | Mapping) else given)
    ]
    if not isinstance(recipe, Recipe):
        if (checkpoints := options.get("checkpoints")) is not None:
            found = find_checkpoints(checkpoints)
            options["checkpoints"] = list(found.values())
            changes += starting_at(found)
        recipe = read_recipe(recipe, changes)
    elif changes:
        raise InputError("overrides: this recipe has been read already. Give them to read_recipe.")

    from gradcli.loading.assembly import assemble

    return assemble(recipe, trust_pickle, options)


def starting_at(checkpoints: Mapping[str, Path]) -> Overrides:
    """The override that builds the model from the first of `checkpoints`, if there is one."""
    return [{"model.checkpoint": str(path)} for path in list(checkpoints.values())[:1]]
