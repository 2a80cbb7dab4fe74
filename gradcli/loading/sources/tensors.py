"""Samples that are rows of tensors in memory, and the files that hold such tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from gradcli.errors import InputError, suggestion
from gradcli.loading.datasets import TensorSamples
from gradcli.loading.samples import Batch, Samples
from gradcli.loading.sources.annotated import AnnotatedSamples
from gradcli.loading.sources.labels import Labels
from gradcli.loading.sources.request import Request
from gradcli.loading.tensor_files import read_tensors


class RowSamples(AnnotatedSamples):
    def __init__(
        self, inputs: Any, target: torch.Tensor, ids: Sequence[str] | None, labels: Labels | None
    ) -> None:
        super().__init__(ids, labels)
        self._rows = TensorSamples(inputs, target)

    def __len__(self) -> int:
        return len(self._rows)

    def collate(self, items: Sequence[int]) -> Batch:
        return self._rows.collate(items)


def named_tensors(path: Path, trust_pickle: bool) -> dict[str, Any]:
    """A file of named tensors, or a saved pair `(x, y)`."""
    held = read_tensors(path, trust_pickle)
    if isinstance(held, list | tuple) and len(held) == 2:
        held = dict(zip("xy", held))
    if not isinstance(held, Mapping):
        raise InputError(
            f"{path}: this holds a {type(held).__name__}, not named tensors. "
            'Save {"x": inputs, "y": targets}.'
        )
    return {str(name): value for name, value in held.items()}


def read_tensor_file(request: Request) -> Samples:
    data, path = request.data, request.path
    held = named_tensors(path, request.trust_pickle)

    def tensor(name: str, key: str) -> torch.Tensor:
        if name not in held:
            remedy = suggestion(name, held)
            raise InputError(f"{path}: nothing is named {name!r} (data.{key}). {remedy}")
        if not isinstance(held[name], torch.Tensor) or held[name].ndim == 0:
            raise InputError(
                f"{path}: {name!r} is not a tensor with a row per sample. Name one as data.{key}."
            )
        return held[name].detach()

    (target_name,) = data.target or ["y"]
    target = tensor(target_name, "target")
    names = data.inputs if isinstance(data.inputs, dict) else {name: name for name in data.inputs}
    inputs = {argument: tensor(name, "inputs") for argument, name in names.items()}
    for argument, values in inputs.items():
        if len(values) != len(target):
            raise InputError(
                f"{path}: {names[argument]!r} has {len(values):,} rows and {target_name!r} has "
                f"{len(target):,}. Save both with the sample axis first."
            )

    labels = None
    single = target.shape[1:] in ((), (1,))
    if data.classes and not single:
        raise InputError(f"{path}: data.classes needs one label per sample. Remove that key.")
    if data.classes or (single and request.loss.name in ("cross_entropy", "nll")):
        written = [str(label) for label in target.flatten().tolist()]
        if data.classes or not target.is_floating_point():
            labels = Labels(written, lambda row: f"{path}, {target_name}[{row}]", request)
            target = labels.target
    by_name = isinstance(data.inputs, dict) or (request.model.hub_task and len(inputs) > 1)
    return RowSamples(inputs if by_name else tuple(inputs.values()), target, None, labels)
