"""Σgᵢ and Σgᵢ² over a batch, coordinate by coordinate, in the gradients' own precision.

Gradients are formed a cache-sized tile at a time, if at all. Both sums are of the gradients times
`LIFT`, which keeps the squares of ordinary ones well inside float32's range. Whoever uses them must
see that they are `in_range`.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradcli.engine.forms import Dense, Form, Indexed, Outer, Tied, spans, step_for

LIFT = 2.0**30


def in_range(largest: Tensor) -> Tensor:
    """Whether lifted squares with this maximum fit float32, with 24 decades of room below."""
    return (largest > 1e-14) & (largest < 1e36)


def add_powers(form: Form, squares: Tensor, sums: Tensor | None = None) -> None:
    """Add a form that is held in memory to matrices of its shape."""
    if isinstance(form, Dense):
        squares += _lifted_square(form.values, LIFT).sum(0)
        if sums is not None:
            sums.add_(form.values.sum(0), alpha=LIFT)
    elif isinstance(form, Indexed):
        index, values = form.index.flatten(), form.coalesced().values.flatten(0, 1)
        squares.index_add_(0, index, _lifted_square(values, LIFT))
        if sums is not None:
            sums.index_add_(0, index, values, alpha=LIFT)
    elif isinstance(form, Tied):
        _add_tied(form, [squares] if sums is None else [squares, sums])
    elif isinstance(form, Outer) and form.left.shape[1] == 1:
        # With one row per sample, Σg = LᵀR and Σg² = (L∘L)ᵀ(R∘R).
        left, right = form.left[:, 0], form.right[:, 0]
        squares.addmm_(_lifted_square(left, LIFT**0.5).T, _lifted_square(right, LIFT**0.5))
        if sums is not None:
            sums.addmm_(left.T, right, alpha=LIFT)
    else:
        assert isinstance(form, Outer)
        _add_tiles(form, squares, sums)


def _lifted_square(values: Tensor, lift: float) -> Tensor:
    return torch.addcmul(values.new_zeros(()), values, values, value=lift * lift)


def _add_tiles(form: Outer, squares: Tensor, sums: Tensor | None) -> None:
    """A few samples at a time go into as many running sums, so that each thread keeps its own."""
    left, right = form.left.mT, form.right
    area = step_for(1, left.device, cached=True)
    lanes = min(form.count, max(2, step_for(form.numel, left.device, cached=True)))
    scratch = left.new_empty(3, lanes * min(form.numel, area))
    for down, across in tiles(form.shape, area):
        pairs = zip(left[:, down].split(lanes), right[..., across].split(lanes))
        shape = lanes, *squares[down, across].shape
        block, firsts, seconds = scratch[:, : math.prod(shape)].unflatten(1, shape)
        firsts.baddbmm_(*next(pairs), beta=0, alpha=LIFT)
        torch.mul(firsts, firsts, out=seconds)
        for a, b in pairs:
            g, first, second = block, firsts, seconds
            if len(a) < lanes:
                g, first, second = g[: len(a)], first[: len(a)], second[: len(a)]
            g.baddbmm_(a, b, beta=0, alpha=LIFT)
            second.addcmul_(g, g)
            if sums is not None:
                first.add_(g)
        _add_lanes(squares[down, across], seconds)
        if sums is not None:
            _add_lanes(sums[down, across], firsts)


def _add_lanes(total: Tensor, lanes: Tensor) -> None:
    for lane in lanes if len(lanes) <= 2 else [lanes.sum(0)]:
        total += lane


def tiles(shape: tuple[int, int], area: int) -> Iterator[tuple[slice, slice]]:
    """The rows and columns of like tiles that cover a matrix, each of at most `area` elements."""
    height, width = shape
    columns = _even(width, max(math.isqrt(2 * area), area // height, 1))
    rows = _even(height, max(1, area // columns))
    for across in spans(width, columns):
        for down in spans(height, rows):
            yield slice(down.start, down.stop), slice(across.start, across.stop)


def _even(length: int, most: int) -> int:
    """Up to `most`, such that the last piece of `length` is not a sliver."""
    piece = math.ceil(length / math.ceil(length / most))
    return min(length, most, piece + (-piece % 16 if piece > 64 else 0))


def looked_up_rows(form: Tied) -> Iterator[tuple[Tensor, Dense]]:
    """The rows that were looked up, a few at a time, with their gradients in full."""
    table, outer = form.indexed, form.outer
    rows, places = table.index.unique(return_inverse=True)
    for span in spans(len(rows), step_for(form.count * form.shape[1], rows.device)):
        chosen = rows[span.start : span.stop]
        inside = (places >= span.start) & (places < span.stop)
        values = table.values * inside[..., None]
        lookups = Indexed((places - span.start) * inside, values, len(span))
        yield chosen, Dense(Tied(Outer(outer.left[..., chosen], outer.right), lookups).dense())


def _add_tied(form: Tied, totals: list[Tensor]) -> None:
    """The products alone, except in the rows that were also looked up."""
    redone = []
    for rows, dense in looked_up_rows(form):
        redone.append((rows, [total[rows] for total in totals]))
        add_powers(dense, *redone[-1][1])
    add_powers(form.outer, *totals)
    for rows, parts in redone:
        for total, part in zip(totals, parts):
            total[rows] = part
