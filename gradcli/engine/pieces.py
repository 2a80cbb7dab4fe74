"""Forms placed inside a tensor, and the sum of several uses of the same elements."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradcli.engine.chunks import Picks, step_for
from gradcli.engine.forms import Dense, Form, Indexed, Lazy, Outer, Tied, lazily_dense


class Piece(NamedTuple):
    """A form that covers consecutive elements of a tensor, counted in row-major order."""

    form: Form
    start: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.form.numel

    def of(self, tensor: Tensor) -> Tensor:
        """The matrix of `tensor`'s elements that this piece covers."""
        return tensor.reshape(-1)[self.start : self.stop].view(self.form.shape)


def assembled(pieces: Sequence[Piece], samples: Picks, start: int, stop: int) -> Tensor:
    """The sum of `pieces` over the elements `start:stop`, as (samples, elements)."""
    total = None
    for piece in pieces:
        values = piece.form.take(samples).dense().flatten(1)
        if len(pieces) == 1 and (piece.start, piece.stop) == (start, stop):
            return values
        if total is None:
            total = values.new_zeros(len(samples), stop - start)
        total[:, piece.start - start : piece.stop - start] += values
    assert total is not None
    return total


def combined(pieces: Sequence[Piece], device: torch.device) -> list[Piece]:
    """Disjoint pieces with the same sum. Uses of one element must add before they are squared."""
    clusters: list[list[Piece]] = []
    reach = 0
    for piece in sorted(pieces, key=lambda piece: piece.start):
        if clusters and piece.start < reach:
            clusters[-1].append(piece)
        else:
            clusters.append([piece])
        reach = max(reach, piece.stop)
    return [Piece(_sum(cluster, device), cluster[0].start) for cluster in clusters]


def _sum(pieces: list[Piece], device: torch.device) -> Form:
    forms = [piece.form for piece in pieces]
    if len(forms) == 1:
        return forms[0]
    if len({(piece.start, piece.form.shape) for piece in pieces}) == 1:
        form = _sum_alike(forms, device)
        if form is not None:
            return form
    start, stop = pieces[0].start, max(piece.stop for piece in pieces)
    return lazily_dense(
        forms[0].count,
        stop - start,
        step_for(stop - start, device),
        lambda samples: assembled(pieces, samples, start, stop),
    )


def _sum_alike(forms: list[Form], device: torch.device) -> Form | None:
    """The sum of forms of one shape, if it has a form as cheap as theirs."""
    steps = [form.step for form in forms if isinstance(form, Lazy)]
    if steps:

        def make(samples: Picks) -> Form:
            return _sum([Piece(_held(form.take(samples))) for form in forms], device)

        return Lazy(range(forms[0].count), forms[0].shape, max(1, min(steps) // len(steps)), make)
    if all(isinstance(form, Dense) for form in forms):
        return Dense(sum((form.dense() for form in forms[1:]), forms[0].dense()))

    leaves = [
        leaf
        for form in forms
        for leaf in ((form.outer, form.indexed) if isinstance(form, Tied) else (form,))
    ]
    outers = [leaf for leaf in leaves if isinstance(leaf, Outer)]
    tables = [leaf for leaf in leaves if isinstance(leaf, Indexed)]
    if len(outers) + len(tables) < len(leaves):
        return None
    if not tables:
        return _joined_outer(outers)
    table = Indexed(
        _joined([table.index for table in tables]),
        _joined([table.values for table in tables]),
        tables[0].height,
    )
    return Tied(_joined_outer(outers), table) if outers else table


def _held(form: Form) -> Form:
    """A form of few samples, built now."""
    parts = list(form.parts())
    return parts[0] if len(parts) == 1 else Dense(torch.cat([part.dense() for part in parts]))


def _joined_outer(outers: list[Outer]) -> Outer:
    left, right = [outer.left for outer in outers], [outer.right for outer in outers]
    return Outer(_joined(left), _joined(right))


def _joined(rows: list[Tensor]) -> Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)
