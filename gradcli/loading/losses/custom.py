"""A user's own `loss(output, target)`, reduced or not."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradcli.errors import InputError
from gradcli.loading.items import is_real, leaves, mapped
from gradcli.loading.losses.base import Loss, NotPerSample, logits_of, main_tensor, unit_free
from gradcli.loading.samples import Batch
from gradcli.precision import widened

Call = Callable[[Any, Any], Tensor]


@dataclass
class CustomLoss(Loss):
    """Calls `function(output, target, **args)`, with the logits as output where there are any.

    A result with one value per sample is used as it is, and further axes are averaged. A scalar
    loss is called on each sample alone, and on every batch the mean or the sum of those values must
    reproduce it.
    """

    name: str
    function: Callable[..., Any]
    args: dict[str, Any]

    def per_sample(self, output: Any, batch: Batch) -> Tensor:
        values, separable = self._values(output, batch)
        if not separable:
            raise NotPerSample(
                f"loss {self.name}: its value on a batch is neither the mean nor the sum of its "
                "values on single samples. Return one value per sample "
                '(for torch\'s losses, reduction="none").'
            )
        return values

    def total(self, output: Any, batch: Batch) -> Tensor:
        values, separable = self._values(output, batch)
        return values.sum() if separable else values * batch.size

    def class_count(self, output: Any, batch: Batch) -> int | None:
        scores = _score_rows(output, batch)
        if scores is None or scores.shape[1] < 2 or batch.target.is_floating_point():
            return None
        return scores.shape[1]

    def columns(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        scores = _score_rows(output, batch)
        if scores is None:
            return {}
        columns = {"target": widened(batch.target.detach().flatten())}
        if self.class_count(output, batch):
            columns["prediction"] = scores.argmax(1)
        elif scores.shape[1] == 1:
            columns["prediction"] = widened(scores.flatten())
        return columns

    def _values(self, output: Any, batch: Batch) -> tuple[Tensor, bool]:
        """The per-sample losses and True, or else the batch's scalar and False."""
        size = batch.size
        output, target = mapped(
            lambda part: widened(part) if is_real(part) else part, (logits_of(output), batch.target)
        )
        call = self._bound(output)
        output, target = _matched(call, output, target, size)
        value = call(output, target)
        if value.numel() == 1 < size:
            value = value.reshape(())
            # Whatever a loss raises on a lone sample, it has shown that it needs its batch.
            with suppress(Exception):
                alone = _alone(call, output, target, size)
                if _reproduces(alone, value) or self._reproduces_in_double(output, target, size):
                    return alone, True
            return value, False
        flattened = isinstance(target, Tensor) and value.shape == (target.numel(),)
        if size > 1 and len(value) != size and not (flattened and len(target) == size):
            raise InputError(
                f"loss {self.name}: it returned shape {tuple(value.shape)} for {size} samples. "
                "Return a scalar, or a tensor with one row per sample."
            )
        return value.reshape(size, -1).mean(1), True

    @torch.no_grad()
    def _reproduces_in_double(self, output: Any, target: Any, size: int) -> bool:
        """Tells rounding, as in 1 − mean(cosine) near zero, from a real dependence on the batch."""
        output, target = mapped(
            lambda part: part.double() if is_real(part) else part, (output, target)
        )
        call = self._bound(output)
        return _reproduces(_alone(call, output, target, size), call(output, target).reshape(()))

    def _bound(self, output: Any) -> Call:
        """The function, with its arguments and own tensors in the device and dtype of `output`."""
        function, args = self.function, self.args
        like = next(filter(is_real, leaves(output)), None)
        if like is not None:
            function = _placed(function, like)
            args = {key: _placed(value, like) for key, value in args.items()}

        def call(output: Any, target: Any) -> Tensor:
            target = mapped(lambda part: part.clone() if isinstance(part, Tensor) else part, target)
            value = function(output, target, **args)
            if not is_real(value):
                found = value.dtype if isinstance(value, Tensor) else type(value).__name__
                raise InputError(
                    f"loss {self.name}: it returned {found}. "
                    "Return a floating-point tensor that can be differentiated."
                )
            return widened(value)

        return call


def _score_rows(output: Any, batch: Batch) -> Tensor | None:
    """The output as (samples, scores), if it is that and the target is one number per sample."""
    scores, target = main_tensor(output), batch.target
    if scores is None or not isinstance(target, Tensor) or target.numel() != batch.size:
        return None
    if scores.dim() > 2 or not is_real(scores) or scores.numel() == 0:
        return None
    squeezed = batch.size == 1 and scores.dim() < 2
    fits = squeezed or scores.shape[:1] == (batch.size,)
    return scores.detach().reshape(batch.size, -1) if fits else None


def _placed(value: Any, like: Tensor) -> Any:
    """A tensor, or a stand-in for a module, on the device and in the dtype of `like`.

    Parameters that are already there stay the same objects, so a loss that holds some of the
    model's weights still reaches them.
    """
    if isinstance(value, Tensor):
        dtype = like.dtype if value.is_floating_point() else None
        return value.to(like.device, dtype, copy=not value.requires_grad)
    if not isinstance(value, nn.Module) or isinstance(value, torch.jit.ScriptModule):
        return value
    twin = object.__new__(type(value))
    for key, part in vars(value).items():
        if key in ("_parameters", "_buffers", "_modules"):
            vars(twin)[key] = {name: _placed(member, like) for name, member in part.items()}
        else:
            vars(twin)[key] = _placed(part, like)
    return twin


def _alone(call: Call, output: Any, target: Any, size: int) -> Tensor:
    """The loss of each sample, from the tensors that have a row per sample or per target."""
    has_tokens = isinstance(target, Tensor) and target.shape[:1] == (size,)
    row_counts = [(size,), *([(target.numel(),)] if has_tokens else [])]

    def pieces(part: Any) -> Any:
        has_rows = isinstance(part, Tensor) and part.shape[:1] in row_counts
        return iter(part.chunk(size)) if has_rows else repeat(part)

    columns = mapped(pieces, (output, target))
    return torch.stack([call(*mapped(next, columns)).reshape(()) for _ in range(size)])


def _reproduces(alone: Tensor, value: Tensor) -> bool:
    """Whether the mean or the sum of the finite values in `alone` is `value`, up to rounding."""
    tolerance = 1e-8 if value.dtype == torch.float64 else 3e-5
    finite = alone.isfinite()
    kept = alone.detach().double().where(finite, 0)
    value, total, slack = value.detach(), kept.sum(), tolerance * kept.abs().sum()
    as_mean = finite.any() & ((value.double() * finite.sum() - total).abs() <= slack)
    as_sum = (value - total).abs() <= slack
    return bool(as_mean | as_sum | (~value.isfinite() & ~finite.all()))


class _Broadcast(Exception):
    pass


class _NoBroadcast(TorchFunctionMode):
    """Stops a call that would pair each sample's row with every other's, as (N, 1) − (N) does."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        shapes = {part.shape for part in args if isinstance(part, Tensor) and part.dim()}
        clash = len(shapes) > 1 and len({tuple(unit_free(shape)) for shape in shapes}) == 1
        if clash and getattr(func, "__name__", "").endswith("loss"):
            raise _Broadcast
        result = func(*args, **(kwargs or {}))
        if clash and isinstance(result, Tensor) and result.numel() > shapes.pop().numel():
            raise _Broadcast
        return result


def _matched(call: Call, output: Any, target: Any, size: int) -> tuple[Any, Any]:
    """Restore a squeezed sample axis, and match (N) with (N, 1) unless the loss does so itself."""
    if not isinstance(output, Tensor):
        return output, target
    outputs = [output[None], output] if size == 1 and 1 not in output.shape else [output]
    pairs = []
    for candidate in outputs:
        pairs.append((candidate, target))
        if (
            isinstance(target, Tensor)
            and target.shape != candidate.shape
            and unit_free(target.shape) == unit_free(candidate.shape)
        ):
            pairs.append((candidate, target.reshape(candidate.shape)))
    if len(pairs) > 1:
        for pair in pairs:
            with suppress(Exception), torch.no_grad(), _NoBroadcast():
                call(*pair)
                return pair
    return output, target
