"""Sessions whose graphs can be differentiated twice, for the weights or for the inputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradcli.curvature.smooth import Smooth
from gradcli.engine.borrow import borrowed, default_dtype
from gradcli.engine.session import Session
from gradcli.errors import InputError
from gradcli.loading.items import is_real, leaves, mapped
from gradcli.loading.losses.base import logits_of
from gradcli.loading.losses.custom import CustomLoss
from gradcli.loading.samples import Batch


def with_inputs(batch: Batch, change: Callable[[str, Tensor], Tensor]) -> Batch:
    """The batch with `change(name, tensor)` in place of each floating-point input.

    A keyword input is named by its key, and a positional one `input`; where several tensors would
    share a name, they are numbered from zero, as in `input.0`.
    """

    def changed(name: str, value: Any) -> Any:
        several, numbers = len(leaves(value)) > 1, count()

        def one(leaf: Any) -> Any:
            number = next(numbers)
            return change(f"{name}.{number}" if several else name, leaf) if is_real(leaf) else leaf

        return mapped(one, value)

    kwargs = {key: changed(key, value) for key, value in batch.kwargs.items()}
    return replace(batch, args=changed("input", batch.args), kwargs=kwargs)


class SmoothSession(Session):
    """Runs the model through `Smooth`, with attention written out."""

    _wide = False

    def _keeps_large_blocks(self) -> bool:
        """Second derivatives hold many tensors the size of the model."""
        return sum(parameter.nbytes for parameter in self.model.parameters()) < 128 << 20

    def _gains_from_channels_last(self) -> bool:
        return True

    def _called(self, batch: Batch) -> Any:
        with sdpa_kernel(SDPBackend.MATH), Smooth(self._wide):
            output = super()._called(batch)
        if isinstance(self.loss, CustomLoss) and logits_of(output) is output:
            # One output may be computed from another. The loss must reach each by its own edge.
            return mapped(lambda part: part.clone() if is_real(part) else part, output)
        return output

    def first_inputs(self) -> dict[str, Tensor]:
        """The floating-point inputs of a batch of the first sample."""
        inputs: dict[str, Tensor] = {}
        group = self.read(self.positions[:1].tolist())
        with_inputs(self.samples.collate(group.items), inputs.setdefault)
        return inputs

    @contextmanager
    def in_float64(self) -> Iterator[None]:
        """Compute wholly in float64 for a while. Graphs from before cannot be used afterwards."""
        holder = nn.ModuleList([self.model, nn.ParameterList(self.parameters.values())])
        before, wide = (self.dtype, self._wide), torch.float64
        with default_dtype(wide), borrowed(holder, lambda tensor: self._moved(tensor, wide)):
            self.dtype, self._wide = wide, True
            try:
                yield
            finally:
                self.dtype, self._wide = before


class InputSession(SmoothSession):
    """Its parameters are zeros that are added to every sample's inputs."""

    def _chosen(self) -> dict[str, Tensor]:
        shifts: dict[str, Tensor] = {
            name: nn.Parameter(torch.zeros(value.shape[1:], dtype=self.dtype, device=self.device))
            for name, value in self.first_inputs().items()
        }
        if not shifts:
            raise InputError("--wrt input: no input is a floating-point tensor. Use --wrt params.")
        return shifts

    def _called(self, batch: Batch) -> Any:
        def shifted(name: str, value: Tensor) -> Tensor:
            shift = self.parameters[name]
            if value.shape[1:] != shift.shape:
                raise InputError(
                    f"--wrt input: {name} has shapes {list(shift.shape)} and "
                    f"{list(value.shape[1:])}. A mean over samples needs one shape for all."
                )
            return value + shift

        return super()._called(with_inputs(batch, shifted))
