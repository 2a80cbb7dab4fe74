"""The running mean and variance of every coordinate, in memory that does not grow with the data.

Batches merge in float64, by Chan, Golub and LeVeque's update of a mean and its squared deviations.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from gradcli import ranks
from gradcli.engine.forms import Dense, Indexed, Outer, step_for
from gradcli.engine.pieces import Piece
from gradcli.engine.spreads import Spread, spread_of
from gradcli.engine.tally import Tally
from gradcli.precision import working

# Small forms wait until they have this many samples, as each merge is a pass over the totals.
_WAITING = 1024
# Dense gradients of `_SMALL` elements wait too. What waits may be `_HELD`, or the totals' size.
_SMALL, _HELD = 1 << 11, 1 << 16


class Moments(Tally):
    """Totals for the parameters of the given sizes."""

    SUMS = ("count", "_totals")
    BYTES = 24
    """For each weight: its totals, and one batch's figures."""

    def __init__(self, sizes: Mapping[str, int], device: torch.device, dtype: torch.dtype) -> None:
        self.count = 0
        self._totals = {name: _Totals(size, device) for name, size in sizes.items()}
        self._rounding = torch.finfo(working(dtype)).eps

    def add(self, pieces: Mapping[str, list[Piece]], count: int) -> None:
        """Take in `count` more gradients."""
        self.count += count
        for name, totals in self._totals.items():
            for piece in pieces[name]:
                totals.add(piece)

    def pop(self, name: str) -> tuple[Tensor, Tensor]:
        """A parameter's flat mean and variance (divisor count − 1), releasing its totals."""
        mean, deviations = self._totals.pop(name).finished(self.count)
        variance = deviations.div_(self.count - 1)
        # Equal gradients differ by rounding from one place in a batch to another.
        for m, v in _chunks(mean, variance):
            v.masked_fill_(v <= (m * (4 * self._rounding)).square_(), 0)
        return mean, variance


class _Totals(Tally):
    """One parameter's totals.

    Gradients that cover the parameter are merged about their mean. Those that touch a part of it
    go into plain float64 sums, in which the zeros elsewhere cost nothing.
    """

    SUMS = ("_count", "_centred", "_sums", "_waiting", "_filled")

    def __init__(self, numel: int, device: torch.device) -> None:
        self._numel, self._device = numel, device
        self._count = 0
        self._centred: Tensor | None = None
        self._sums: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}
        self._filled = 0

    def _zeros(self) -> Tensor:
        return torch.zeros(2, self._numel, dtype=torch.float64, device=self._device)

    def add(self, piece: Piece) -> None:
        whole = piece.form.numel == self._numel
        for part in piece.form.parts():
            if not whole or isinstance(part, Indexed):
                self._sum(Piece(part, piece.start))
            elif isinstance(part, Outer) and part.left.shape[1] == 1:
                self._wait(part)
            elif isinstance(part, Dense) and part.numel <= _SMALL:
                rows = part.values.reshape(part.count, 1, -1)
                self._wait(Outer(rows, rows.new_ones(part.count, 1, 1)))
            else:
                self._merge(part.count, spread_of(part))

    def _wait(self, form: Outer) -> None:
        """Copy the factors into lasting buffers. Holding on to them would fragment the heap."""
        width, held = sum(form.shape), max(4 * self._numel, _HELD)
        room = min(_WAITING, step_for(width, self._device), held // width)
        if 2 * form.count > room:
            self._merge(form.count, spread_of(form))
            return
        if not self._waiting or form.shape != Outer(*self._waiting.values()).shape:
            self._flush()
            self._waiting = dict(enumerate(form.left.new_zeros(room, 1, n) for n in form.shape))
        if self._filled + form.count > room:
            self._flush()
        for buffer, factor in zip(self._waiting.values(), (form.left, form.right)):
            buffer[self._filled : self._filled + form.count] = factor
        self._filled += form.count

    def _flush(self) -> None:
        if self._filled:
            form, self._filled = Outer(*self._waiting.values()).take(range(self._filled)), 0
            self._merge(form.count, spread_of(form))

    def before_merging(self) -> None:
        """Take the deviations about the mean of all ranks, so that they add."""
        self._flush()
        self._waiting = {}
        count = sum(ranks.exchanged("the counts of moments", self._count))
        if count:
            self._centred = self._zeros() if self._centred is None else self._centred
            common = self._centred[0] * (self._count / count)
            ranks.combine(common)
            for mean, deviations, overall in _chunks(*self._centred, common):
                shift = mean.sub_(overall)
                deviations.addcmul_(shift, shift, value=self._count)
                torch.mul(overall, ranks.leads(), out=mean)

    def _merge(self, count: int, spread: Spread) -> None:
        total = self._count + count
        unscale = spread.scale.reciprocal()
        square = unscale.square()
        if self._centred is None:
            self._count, self._centred = total, unscale.new_empty(2, self._numel)
            self._centred[0].copy_(spread.mean.flatten()).mul_(unscale)
            self._centred[1].copy_(spread.deviations.flatten()).mul_(square)
            return
        chunks = _chunks(*self._centred, spread.mean.flatten(), spread.deviations.flatten())
        for mean, deviations, new_mean, new_deviations in chunks:
            shift = new_mean.double().mul_(unscale).sub_(mean)
            mean.add_(shift, alpha=count / total)
            deviations.addcmul_(shift, shift, value=self._count * count / total)
            deviations.addcmul_(new_deviations.double(), square)
        self._count = total

    def _sum(self, piece: Piece) -> None:
        if self._sums is None:
            self._sums = self._zeros()
        sums, squares = piece.of(self._sums[0]), piece.of(self._sums[1])
        form = piece.form
        if isinstance(form, Indexed):
            values = form.coalesced().values.flatten(0, 1).double()
            sums.index_add_(0, form.index.flatten(), values)
            squares.index_add_(0, form.index.flatten(), values.square_())
        else:
            spread = spread_of(form)
            mean = spread.mean.double() / spread.scale
            sums.add_(mean, alpha=form.count)
            squares.addcmul_(mean, mean, value=form.count)
            squares.addcdiv_(spread.deviations.double(), spread.scale.square())

    def finished(self, count: int) -> tuple[Tensor, Tensor]:
        """The mean and summed squared deviations over `count` gradients, absent ones being zero."""
        self._flush()
        sums = self._sums
        if sums is None and self._count == count and self._centred is not None:
            return self._centred[0], self._centred[1]
        rest = count - self._count
        if sums is None:
            sums = self._zeros()
        for mean, squares in _chunks(*sums):
            mean.div_(rest)
            noise = squares * (8 * torch.finfo(torch.float64).eps)
            squares.addcmul_(mean, mean, value=-rest).masked_fill_(squares < noise, 0)
        if self._centred is None:
            return sums[0], sums[1]
        self._merge(rest, Spread(sums[0], sums[1], sums.new_ones(())))
        return self._centred[0], self._centred[1]


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching runs of flat float64 tensors, short enough to stay in cache."""
    step = step_for(4, tensors[0].device, cached=True)
    if len(tensors[0]) <= step:
        return iter([tensors])
    return zip(*(tensor.split(step) for tensor in tensors))
