"""The mean and the summed squared deviations of one batch's gradients, coordinate by coordinate.

All is done in the batch's own precision, about the batch's own mean so that nothing cancels, and
after scaling by a power of two so that float32 squares neither underflow nor overflow.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradcli.engine.chunks import step_for
from gradcli.engine.forms import Dense, Form, Outer, Tied
from gradcli.engine.powers import LIFT, add_powers, looked_up_rows, tiles

CANCELLED = 0.1
"""Deviations under this share of the squares have lost too many digits, if taken from sums."""


class Spread(NamedTuple):
    """The figures of the gradients times `scale`."""

    mean: Tensor
    deviations: Tensor
    scale: Tensor


def spread_of(form: Form) -> Spread:
    """For a `Dense`, `Outer` or `Tied` form."""
    if isinstance(form, Dense):
        if form.count == 1:
            mean = form.values[0]
            return Spread(mean, torch.zeros_like(mean), mean.new_ones((), dtype=torch.float64))
        scale = _scale(form.values, 20)
        return Spread(*_centred(form.values * scale), scale)
    if isinstance(form, Tied):
        return _tied(form)
    assert isinstance(form, Outer)
    left, right = _scale(form.left, -5), _scale(form.right, -5)
    small = Outer(form.left * left, form.right * right)
    return Spread(
        *(_single_rows if form.left.shape[1] == 1 else _tiled)(small), left * right * LIFT
    )


def _single_rows(form: Outer) -> tuple[Tensor, Tensor]:
    """From plain sums, for which no gradient is formed; in full only for rows that cancel."""
    squares, mean = form.left.new_zeros(2, *form.shape)
    add_powers(form, squares, mean)
    mean /= form.count
    deviations = torch.addcmul(squares, mean, mean, value=-form.count)
    margin = squares.mul_(CANCELLED).sub_(deviations).amax(1)
    (doubted,) = (~(margin <= 0)).nonzero(as_tuple=True)
    if len(doubted):
        mean[doubted], deviations[doubted] = _tiled(Outer(form.left[..., doubted], form.right))
    return mean, deviations


def _scale(tensor: Tensor, power: int) -> Tensor:
    """A power of two that brings the largest element near 2 to the `power`."""
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    exponent = torch.frexp(torch.stack(in_memory_order.aminmax()).abs().max()).exponent
    return torch.exp2((power - exponent).clamp(-120, 120).double())


def _summed(block: Tensor) -> Tensor:
    """The sum over the sample axis, as a product, in one run of samples per thread.

    Each thread then sums those that it has just computed: reading another core's cache took longer
    than the products themselves.
    """
    lanes = math.gcd(len(block), torch.get_num_threads())
    runs = block.reshape(lanes, len(block) // lanes, -1)
    return (runs.new_ones(lanes, 1, runs.shape[1]) @ runs).sum((0, 1)).view(block.shape[1:])


def _centred(block: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and summed squared deviations over the sample axis of a scratch `block`."""
    mean = _summed(block).div_(len(block))
    return mean, _summed(block.sub_(mean).mul_(block))


def _tiled(form: Outer) -> tuple[Tensor, Tensor]:
    """`_centred` of the lifted gradients, for one tile of the matrix at a time."""
    left, right = form.left.mT, form.right
    area = min(form.numel, step_for(2 * form.count, left.device))
    buffer = left.new_empty(form.count * area)
    mean, deviations = left.new_empty(2, *form.shape)
    for i, j in tiles(form.shape, area):
        shape = form.count, *mean[i, j].shape
        tile = buffer[: math.prod(shape)].view(shape)
        tile.baddbmm_(left[:, i], right[..., j], beta=0, alpha=LIFT)
        mean[i, j], deviations[i, j] = _centred(tile)
    return mean, deviations


def _tied(form: Tied) -> Spread:
    """The products' spread, with the rows that were also looked up done again in full."""
    mean, deviations, own = spread_of(form.outer)
    scale = own.minimum(_scale(form.indexed.values, 40))
    if scale < own:
        mean.mul_(scale / own)
        deviations.mul_((scale / own).square())
    for rows, dense in looked_up_rows(form):
        mean[rows], deviations[rows] = _centred(dense.values * scale)
    return Spread(mean, deviations, scale)
