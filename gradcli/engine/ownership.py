"""Measuring which sample owns each row of a site's output gradient.

The backward pass is linear. If sample i's loss is weighted by 2ᵏ, the rows that only it depends on
scale by exactly 2ᵏ, rounding included, so a second pass spells out each row's owner. A row that
scales by none of the weights is shared between samples. No axis is assumed to be the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcli.precision import tolerance, widened

Backward = Callable[[Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class Regular:
    """Along `axis`, the samples take turns of `inner` rows each, `outer` times over.

    A single sample owns everything and has no axis.
    """

    count: int
    axis: int | None = None
    outer: int = 1
    inner: int = 1

    def split(self, tensor: Tensor, axis: int | None) -> Tensor:
        """(samples, *shape), in which `axis` holds each sample's own rows."""
        if axis is None:
            return tensor[None]
        turns = tensor.unflatten(axis, (self.outer, self.count, self.inner))
        return turns.movedim(axis + 1, 0).flatten(axis + 1, axis + 2)

    def rows(self, device: torch.device) -> Tensor:
        """The owner of each row."""
        rows = torch.arange(self.outer * self.count * self.inner, device=device)
        return rows // self.inner % self.count

    def resized(self, shape: Sequence[int], count: int, same_inputs: bool) -> "Regular | None":
        """This layout in another batch, if it can be inferred.

        Longer samples are never inferred: a factor of `outer` or `inner` may have been 1.
        """
        if self.axis is None or self.axis >= len(shape) or shape[self.axis] % count:
            return None
        each, known = shape[self.axis] // count, self.outer * self.inner
        if each == known and (same_inputs or 1 in (self.outer, self.inner)):
            return Regular(count, self.axis, self.outer, self.inner)
        if same_inputs or each > known or 1 not in (self.outer, self.inner):
            return None
        return Regular(count, self.axis, *((1, each) if self.outer == 1 else (each, 1)))


@dataclass(frozen=True)
class Irregular:
    """Along `axis`, row r belongs to sample `owner[r]`, or to none (−1) if its gradient is zero."""

    count: int
    axis: int
    owner: Tensor
    index: Tensor
    padding: Tensor

    @staticmethod
    def of(owner: Tensor, count: int, axis: int) -> "Irregular":
        sizes = torch.bincount(owner + 1, minlength=count + 1)
        steps = torch.arange(max(1, int(sizes[1:].max())), device=owner.device)
        padding = steps >= sizes[1:, None]
        places = (sizes.cumsum(0)[:-1, None] + steps).masked_fill_(padding, 0)
        return Irregular(count, axis, owner, owner.argsort(stable=True)[places], padding)

    def split(self, tensor: Tensor, axis: int | None) -> Tensor:
        """(samples, *shape), in which `axis` holds each sample's own rows and then zeros."""
        assert axis is not None
        rows = tensor.movedim(axis, 0)[self.index]
        padding = self.padding.view(*self.padding.shape, *[1] * (tensor.ndim - 1))
        return rows.masked_fill_(padding, 0).movedim(1, axis + 1)

    def rows(self, device: torch.device) -> Tensor:
        """The owner of each row."""
        return self.owner


Owners = Regular | Irregular


Fits = frozenset[tuple[int | None, int, int]]
"""Regular layouts, each as its `axis`, `outer` and `inner`."""


@dataclass(frozen=True)
class Measured:
    """Owners, and all the regular layouts that fit, if enough samples bore witness."""

    owners: Owners
    fits: Fits = frozenset()

    @property
    def reusable(self) -> bool:
        return len(self.fits) == 1


def digits(count: int, precision: torch.dtype) -> tuple[int, int]:
    """The number of distinct weights that fit the type's range, and the passes that need."""
    radix = 4 if precision == torch.float16 else 64
    passes = 1
    while radix**passes < count:
        passes += 1
    return radix, passes


def measure(
    gradients: Sequence[Tensor], backward: Backward, count: int, precision: torch.dtype
) -> list[Measured | None]:
    """The owners of each gradient's rows; None where no axis separates the samples.

    `backward(weights)` computes the same gradients again, with the losses weighted.
    """
    radix, passes = digits(count, precision)
    samples = torch.arange(count, device=gradients[0].device)
    found: list[dict[int, Tensor] | None] = [None] * len(gradients)
    for place in (radix**power for power in range(passes)):
        # No weight is 1, which a backward that ignores its input's scale would imitate.
        weights = torch.exp2((samples // place % radix + 1).double())
        for number, (plain, weighted) in enumerate(zip(gradients, backward(weights))):
            earlier = found[number]
            axes = range(plain.ndim) if earlier is None else list(earlier)
            digit = _digits_by_axis(widened(plain), widened(weighted), axes, count, precision)
            found[number] = {
                axis: value if earlier is None else earlier[axis] + place * value
                for axis, value in digit.items()
            }
    layouts = [_layout(by_axis or {}, count) for by_axis in found]
    if precision == torch.float16:
        # Rows too faint to trace still count in float16, so only an unambiguous layout will do.
        return [layout if layout and layout.reusable else None for layout in layouts]
    return layouts


def _digits_by_axis(
    plain: Tensor, weighted: Tensor, axes: Sequence[int], count: int, precision: torch.dtype
) -> dict[int, Tensor]:
    """For each axis whose rows each scale by one power of two, k − 1 of each row's 2ᵏ.

    A row too close to underflow to say is negative.
    """
    info = torch.finfo(precision)
    floor = info.smallest_normal * (1 / 16 if precision == torch.float16 else 2**20)
    magnitude, weighted_magnitude = plain.abs(), weighted.abs()
    found: dict[int, Tensor] = {}
    for axis in axes:
        # After the first fit, only an axis that could hold a regular layout is of interest.
        if found and plain.shape[axis] % count:
            continue
        size, weighted_size = _row_maxima(magnitude, axis), _row_maxima(weighted_magnitude, axis)
        silent = size <= floor
        exponent = (weighted_size.double() / size).log2_().round_().masked_fill_(silent, 64)
        weight = torch.exp2(exponent).to(plain.dtype)
        slack = weight * (tolerance(precision) * size + floor)
        if not (((weighted_size - weight * size).abs() <= slack) & (exponent >= 1)).all():
            continue
        spread = weight.view(-1, *[1] * (plain.ndim - axis - 1))
        residual = torch.addcmul(weighted, plain, spread, value=-1).abs_()
        if (_row_maxima(residual, axis) <= slack).all():
            found[axis] = (exponent.long() - 1).masked_fill_(silent, -1)
    return found


def _row_maxima(tensor: Tensor, axis: int) -> Tensor:
    others = [other for other in range(tensor.ndim) if other != axis]
    return tensor.amax(others) if others else tensor


def _layout(by_axis: dict[int, Tensor], count: int) -> Measured | None:
    by_axis = {axis: owner.clamp(min=-1) for axis, owner in by_axis.items() if owner.max() < count}
    if not by_axis:
        return None
    fits = [
        layout
        for axis, owner in by_axis.items()
        for layout in _regular_layouts(len(owner), count, axis)
        if ((layout.rows(owner.device) == owner) | (owner < 0)).all()
    ]
    axis, owner = next(iter(by_axis.items()))
    if not fits or fits[0].axis != axis:
        return Measured(Irregular.of(owner, count, axis))
    witnesses = len(owner[owner >= 0].unique())
    shown = frozenset((fit.axis, fit.outer, fit.inner) for fit in fits)
    return Measured(fits[0], shown if witnesses >= min(count, 3) else frozenset())


def _regular_layouts(rows: int, count: int, axis: int) -> list[Regular]:
    each = 0 if rows % count else rows // count
    small = [outer for outer in range(1, int(each**0.5) + 1) if each % outer == 0]
    outers = sorted({*small, *(each // outer for outer in small)})
    return [Regular(count, axis, outer, each // outer) for outer in outers]
