"""A model, its data and its loss, with the settings under which they are analysed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack

import torch
from torch import nn

from gradcli.errors import InputError, suggestion
from gradcli.loading.datasets import as_samples
from gradcli.loading.losses import as_loss
from gradcli.loading.models import LoadedModel
from gradcli.loading.series import Checkpoints
from gradcli.loading.tract import as_tract
from gradcli.recipe import Recipe

Progress = Callable[[str, int, int], None]
"""Called as `progress(stage, samples done, samples in all)`."""


class Options(TypedDict, total=False):
    """The keywords that `Problem` and every analysis take. An analysis overrides its problem."""

    mode: Literal["eval", "train"]
    params: str | Sequence[str] | Mapping[str, Sequence[str]]
    batch_size: int | Literal["auto"]
    device: str | torch.device
    dtype: str | torch.dtype | None
    limit: int | None
    seed: int
    skip_nonfinite: bool
    tf32: bool
    checkpoints: Checkpoints | None
    memory: int | str | None
    progress: Progress | None


@dataclass(frozen=True)
class Settings:
    """`Options` with their defaults. A `dtype` of None keeps the model's own."""

    mode: Literal["eval", "train"] = "eval"
    params: str | Sequence[str] | Mapping[str, Sequence[str]] = "*"
    batch_size: int | Literal["auto"] = "auto"
    device: str | torch.device = "auto"
    dtype: str | torch.dtype | None = None
    limit: int | None = None
    seed: int = 0
    skip_nonfinite: bool = False
    tf32: bool = False
    checkpoints: Checkpoints | None = None
    memory: int | str | None = None
    progress: Progress | None = None

    def updated(self, options: Options) -> Self:
        """A copy with `options` applied."""
        for key in options:
            if key not in Options.__annotations__:
                raise InputError(
                    f"{key}: unknown option. {suggestion(key, Options.__annotations__)}"
                )
        if isinstance(paths := options.get("checkpoints"), Iterator):  # such as Path.glob's
            options = options | {"checkpoints": list(paths)}
        return replace(self, **options)


class Problem:
    """What an analysis studies.

    Args:
        model: Any module. Analyses leave it as they found it.
        data: A Dataset (map-style or iterable), a DataLoader, or `(inputs, targets)`.
        loss: A named loss, `{"name": ..., "args": {...}}`, or a function `loss(output, target)`.
        collate: Joins a list of dataset items into a batch, for samples of unequal shape.
        tract: `{"layer": ..., "lambda": ...}`, to have the gradient analyses measure TrAct's.
        implicit: The keys of a recipe's `implicit` section, for an equilibrium model.
        trust_pickle: Let `checkpoints` run code as they load.
        **options: Defaults for every analysis of this problem; see `Options`.

    Attributes:
        disposable: Set it if the model will not be used again. Analyses then keep no copy of its
            weights, so a forward pass that writes to them is not undone.
        journal: Where a command keeps the state that `--resume` continues from.
        recipe: The recipe that it was loaded from, if any.
        weight_notes: Those of `notes` that no longer hold once a checkpoint replaces the weights.
        rebuild: For a Hugging Face recipe, loads the model in a `save_pretrained` folder.
    """

    disposable = False
    journal: Any = None
    recipe: Recipe | None = None
    weight_notes: Sequence[str] = ()
    rebuild: Callable[[Path], LoadedModel] | None = None

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        loss: str | Mapping[str, Any] | Callable[..., Any] = "cross_entropy",
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        tract: Mapping[str, Any] | None = None,
        implicit: Mapping[str, Any] | None = None,
        trust_pickle: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model: expected a torch.nn.Module, got {type(model).__name__}.")
        self.model, self.trust_pickle = model, trust_pickle
        self.settings = Settings().updated(options)
        self.notes: list[str] = []
        self.samples = as_samples(data, collate, self.settings, self.notes)
        self.loss = as_loss(loss)
        self.tract = as_tract(tract)
        self.implicit = implicit
