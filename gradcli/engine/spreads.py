"""The mean and the summed squared deviations of one batch's gradients, coordinate by coordinate.

All is done in the batch's own precision, about the batch's own mean so that nothing cancels, and
after scaling by a power of two so that float32 squares neither underflow nor overflow.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradcli.engine.forms import Dense, Form, Indexed, Outer, Tied, spans, step_for

# Where the deviations are less than this share of the squares, their difference is not trusted.
_CANCELLED = 1e-2


class Spread(NamedTuple):
    """The figures of the gradients times `scale`."""

    mean: Tensor
    deviations: Tensor
    scale: Tensor


def spread_of(form: Form) -> Spread:
    """For a `Dense`, `Outer` or `Tied` form."""
    if isinstance(form, Dense):
        scale = _scale(form.values)
        return Spread(*_centred(form.values * scale), scale)
    if isinstance(form, Tied):
        return _tied(form)
    assert isinstance(form, Outer)
    if form.left.shape[1] == 1:
        return _single_rows(form)
    scale = _scale(form.left)
    mean, deviations = _tiled(form.left * scale, form.right)
    return Spread(mean, deviations, scale)


def summed_squares(form: Form) -> Tensor:
    """Σᵢ gᵢ², coordinate by coordinate, in float64. For the same forms as `spread_of`."""
    if isinstance(form, Outer) and form.left.shape[1] > 1:
        scale = _scale(form.left)
        (squares,) = _tiled(form.left * scale, form.right, _squared)
    else:
        mean, squares, scale = spread_of(form)
        squares.addcmul_(mean, mean, value=form.count)
    return squares.double().div_(scale.square())


def _single_rows(form: Outer) -> Spread:
    """With one row per sample, Σg = LᵀR and Σg² = (L∘L)ᵀ(R∘R): no gradient is ever formed.

    Rows of the matrix in which that difference cancels are done again in full.
    """
    count, scale, right = form.count, _scale(form.left), form.right[:, 0]
    left = form.left[:, 0] * scale
    mean = (left.T @ right).div_(count)
    squares = left.mul_(left).T @ (right * right)
    deviations = torch.addcmul(squares, mean, mean, value=-count)
    margin = squares.mul_(_CANCELLED).sub_(deviations).amax(1)
    (doubted,) = (~(margin <= 0)).nonzero(as_tuple=True)
    if len(doubted):
        mean[doubted], deviations[doubted] = _tiled(form.left[..., doubted] * scale, form.right)
    return Spread(mean, deviations, scale)


def _scale(*tensors: Tensor) -> Tensor:
    """A power of two that brings the largest element near 2²⁰."""
    ends = [end for tensor in tensors for end in _in_memory_order(tensor).aminmax()]
    exponent = torch.frexp(torch.stack(ends).abs().max()).exponent
    return torch.exp2((20 - exponent).clamp(-120, 120).double())


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def _lanes(block: Tensor) -> Tensor:
    """The samples in one run per thread.

    Each thread then sums those that it has just computed: reading another core's cache took longer
    than the products themselves.
    """
    lanes = math.gcd(len(block), torch.get_num_threads())
    return block.reshape(lanes, len(block) // lanes, -1)


def _summed(lanes: Tensor) -> Tensor:
    """The sum over all samples. As a product, it is faster than `sum`."""
    return (lanes.new_ones(len(lanes), 1, lanes.shape[1]) @ lanes).sum((0, 1))


def _squared(block: Tensor) -> tuple[Tensor]:
    """The sum of squares over the sample axis of a scratch `block`."""
    return (_summed(_lanes(block.mul_(block))).view(block.shape[1:]),)


def _centred(block: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and summed squared deviations over the sample axis of a scratch `block`."""
    mean = _summed(_lanes(block)).view(block.shape[1:]).div_(len(block))
    return mean, *_squared(block.sub_(mean))


def _tiled(
    left: Tensor, right: Tensor, reduce: Callable[[Tensor], tuple[Tensor, ...]] = _centred
) -> list[Tensor]:
    """Reduce all samples' gradients for one tile of the matrix at a time, in one reused buffer."""
    count, height, width = len(left), left.shape[2], right.shape[2]
    area = step_for(count, left.device)
    columns = min(width, max(1, math.isqrt(2 * area) // 16 * 16, area // height))
    columns = _even(width, columns)
    rows = _even(height, max(1, area // columns))
    buffer = left.new_empty(count * rows * columns)
    results: list[Tensor] = []
    for across in spans(width, columns):
        for down in spans(height, rows):
            i, j = slice(down.start, down.stop), slice(across.start, across.stop)
            tile = buffer[: count * len(down) * len(across)].view(count, len(down), -1)
            torch.bmm(left[..., i].mT, right[..., j], out=tile)
            parts = reduce(tile)
            results = results or [left.new_empty(height, width) for _ in parts]
            for result, part in zip(results, parts):
                result[i, j] = part
    return results


def _even(length: int, most: int) -> int:
    """About `most`, but such that the last piece of `length` is not a sliver."""
    piece = math.ceil(length / math.ceil(length / most))
    return min(length, piece + (-piece % 16 if piece > 64 else 0))


def _tied(form: Tied) -> Spread:
    """The products' spread, with the rows that were also looked up done again in full."""
    table, right = form.indexed, form.outer.right
    scale = _scale(form.outer.left, table.values)
    left, values = form.outer.left * scale, table.values * scale
    mean, deviations = _tiled(left, right)
    rows, places = table.index.unique(return_inverse=True)
    for span in spans(len(rows), step_for(form.count * form.shape[1], left.device)):
        chosen = rows[span.start : span.stop]
        inside = (places >= span.start) & (places < span.stop)
        lookups = Indexed((places - span.start) * inside, values * inside[..., None], len(span))
        block = Tied(Outer(left[..., chosen], right), lookups).dense()
        mean[chosen], deviations[chosen] = _centred(block)
    return Spread(mean, deviations, scale)
