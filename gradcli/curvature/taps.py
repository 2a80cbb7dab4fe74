"""A session whose output carries the tensors that a Jacobian is taken with respect to."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.curvature.sessions import SmoothSession, with_inputs
from gradcli.errors import InputError, suggestion
from gradcli.loading.items import is_real, mapped
from gradcli.loading.losses.base import Loss, main_tensor, scores_of
from gradcli.loading.problem import Problem, Settings
from gradcli.loading.samples import Batch
from gradcli.precision import widened


@dataclass(frozen=True)
class _Tapped:
    """The model's output, with the tensors to differentiate it by."""

    logits: Tensor
    taps: dict[str, Tensor]


@dataclass
class _NoLoss(Loss):
    """Gives the forward check something to compare, since a Jacobian needs no loss."""

    name: str

    def per_sample(self, output: Any, batch: Batch) -> Tensor:
        if batch.size > 1 and output.logits.shape[:1] != (batch.size,):
            raise RuntimeError("the output has no row per sample")  # so they are run one at a time
        return widened(output.logits).reshape(batch.size, -1).square().mean(1)

    def columns(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        return {}


class JacobianSession(SmoothSession):
    """Taps what `wrt` names: `input`, `params`, or the output of a module.

    Attributes:
        wrt: For `input`, the embedding's name if the inputs turned out to be tokens.
    """

    def __init__(self, problem: Problem, settings: Settings, per_sample: bool, wrt: str) -> None:
        super().__init__(problem, settings, per_sample)
        self.loss, self.wrt = _NoLoss(problem.loss.name), wrt
        self._modules = dict(self.model.named_modules(remove_duplicate=False))
        if wrt not in ("input", "params", *filter(None, self._modules)):
            choices = ["input", "params", *filter(None, self._modules)]
            raise InputError(f"wrt: the model has no module {wrt!r}. {suggestion(wrt, choices)}")

    def _chosen(self) -> dict[str, Tensor]:
        self.converts &= self.wrt != "params"
        if self.wrt == "input" and not self.first_inputs():
            tables = (
                name
                for name, m in self._modules.items()
                if isinstance(m, nn.Embedding | nn.EmbeddingBag)
            )
            self.wrt = next(tables, "")
            if not self.wrt:
                raise InputError(
                    "--wrt input: no input is a floating-point tensor. Name a module, or params."
                )
        return super()._chosen() if self.wrt == "params" else {}

    def _called(self, batch: Batch) -> _Tapped:
        taps = dict(self.parameters)

        def tapped(name: str, value: Tensor) -> Tensor:
            # Adding a zero, unlike detaching, keeps the path from an earlier tap through this one.
            taps[name] = torch.zeros_like(value, requires_grad=True)
            return value + taps[name]

        calls = count()

        def hook(module: nn.Module, args: Any, output: Any) -> Any:
            chosen, number = main_tensor(output), next(calls)
            name = f"{self.wrt}.{number}" if number else self.wrt
            return mapped(lambda v: tapped(name, v) if v is chosen and is_real(v) else v, output)

        if self.wrt == "input":
            batch = with_inputs(batch, tapped)
            if batch.size > 1 and any(tap.shape[:1] != (batch.size,) for tap in taps.values()):
                raise RuntimeError("an input has no row per sample")
        if self.wrt in ("input", "params"):
            output = super()._called(batch)
        else:
            with self._modules[self.wrt].register_forward_hook(hook):
                output = super()._called(batch)
        return _Tapped(scores_of(output, self.loss.name), taps)
