"""Σgᵢ and Σgᵢ² over a batch, coordinate by coordinate, in the gradients' own precision.

Gradients are formed a cache-sized tile at a time, if at all. Both sums are of the gradients times
`LIFT`, which keeps the squares of ordinary ones well inside float32's range. Whoever uses them must
see that they are `in_range`.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradcli.engine.chunks import spans, step_for
from gradcli.engine.forms import Dense, Form, Indexed, Outer, Tied

LIFT = 2.0**30
# The most samples in one product. Where values repeat, their rounding errors add up in step.
_TERMS = 1024


def in_range(largest: Tensor) -> Tensor:
    """Whether lifted squares with this maximum fit float32, with 24 decades of room below."""
    return (largest > 1e-14) & (largest < 1e36)


def is_single_row(form: Form) -> bool:
    """Whether each gradient is one outer product, so that plain sums need not form it."""
    outer = form.outer if isinstance(form, Tied) else form
    return isinstance(outer, Outer) and outer.left.shape[1] == 1


def add_powers(
    form: Form, squares: Tensor, sums: Tensor | None = None, centre: Tensor | None = None
) -> None:
    """Add a form that is held in memory to matrices of its shape.

    With a `centre`, that matrix is first rounded to the form's type and taken from each gradient.
    """
    if isinstance(form, Dense):
        values = form.values if centre is None else form.values - centre.to(squares.dtype)
        squares += _lifted_square(values, LIFT).sum(0)
        if sums is not None:
            sums.add_(values.sum(0), alpha=LIFT)
    elif isinstance(form, Indexed):
        assert sums is None and centre is None
        values = form.coalesced().values.flatten(0, 1)
        squares.index_add_(0, form.index.flatten(), _lifted_square(values, LIFT))
    elif isinstance(form, Tied):
        _add_tied(form, squares, sums, centre)
    else:
        assert isinstance(form, Outer)
        if centre is None and is_single_row(form):
            _add_single_rows(form.left[:, 0], form.right[:, 0], squares, sums)
        else:
            _add_tiles(form, squares, sums, centre)


def _add_single_rows(left: Tensor, right: Tensor, squares: Tensor, sums: Tensor | None) -> None:
    """Σg = LᵀR and Σg² = (L∘L)ᵀ(R∘R)."""
    # Not `addmm_`, which on small matrices adds the samples to the total one by one.
    for a, b in zip(left.split(_TERMS), right.split(_TERMS)):
        squares += _lifted_square(a, LIFT**0.5).T @ _lifted_square(b, LIFT**0.5)
        if sums is not None:
            sums.add_(a.T @ b, alpha=LIFT)


def _lifted_square(values: Tensor, lift: float) -> Tensor:
    return torch.addcmul(values.new_zeros(()), values, values, value=lift * lift)


def _add_tiles(form: Outer, squares: Tensor, sums: Tensor | None, centre: Tensor | None) -> None:
    """A few samples at a time go into as many running sums, so that each thread keeps its own."""
    left, right = form.left.mT, form.right
    area = step_for(1, left.device, cached=True)
    lanes = min(form.count, max(2, step_for(form.numel, left.device, cached=True)))
    scratch = left.new_empty(3, lanes * min(form.numel, area))
    for down, across in tiles(form.shape, area):
        pairs = zip(left[:, down].split(lanes), right[..., across].split(lanes))
        shape = lanes, *squares[down, across].shape
        block, firsts, seconds = scratch[:, : math.prod(shape)].unflatten(1, shape)
        start = None if centre is None else centre[down, across].to(left.dtype) * -LIFT
        _form(firsts, *next(pairs), start)
        torch.mul(firsts, firsts, out=seconds)
        for a, b in pairs:
            g, first, second = block, firsts, seconds
            if len(a) < lanes:
                g, first, second = g[: len(a)], first[: len(a)], second[: len(a)]
            _form(g, a, b, start)
            second.addcmul_(g, g)
            if sums is not None:
                first.add_(g)
        _add_lanes(squares[down, across], seconds)
        if sums is not None:
            _add_lanes(sums[down, across], firsts)


def _form(block: Tensor, left: Tensor, right: Tensor, start: Tensor | None) -> None:
    if start is None:
        block.baddbmm_(left, right, beta=0, alpha=LIFT)
    else:
        torch.baddbmm(start, left, right, alpha=LIFT, out=block)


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


def _add_tied(form: Tied, squares: Tensor, sums: Tensor | None, centre: Tensor | None) -> None:
    """The products alone, except in the rows that were also looked up."""
    redone = []
    for rows, dense in looked_up_rows(form):
        own = squares[rows], None if sums is None else sums[rows]
        add_powers(dense, *own, None if centre is None else centre[rows])
        redone.append((rows, *own))
    add_powers(form.outer, squares, sums, centre)
    for rows, own_squares, own_sums in redone:
        squares[rows] = own_squares
        if sums is not None and own_sums is not None:
            sums[rows] = own_sums
