"""The running mean and variance of every coordinate, in memory that does not grow with the data.

Totals merge in float64, by Chan, Golub and LeVeque's update of a mean and its squared deviations.
A parameter's first gradients are taken about their own mean, at a scale of their own. Later ones go
into running sums, which is faster: about the mean so far, or about zero where the first show that
this would not cancel. Should the sums cancel or leave their range all the same, the analysis starts
again without them.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from gradcli import ranks
from gradcli.engine.behaviour import Restart
from gradcli.engine.chunks import step_for
from gradcli.engine.engine import Engine
from gradcli.engine.forms import Form, Indexed
from gradcli.engine.pieces import Piece
from gradcli.engine.powers import LIFT, add_powers, in_range, is_single_row
from gradcli.engine.spreads import CANCELLED, Spread, spread_of
from gradcli.engine.tally import Tally
from gradcli.precision import working

# Among fewer gradients than this, some coordinate of a large model cancels by chance.
_TELLING = 16
# Running sums move into float64 after this many additions.
_ADDITIONS = 64
# Lifted squares under this may have underflowed, and say nothing about cancellation.
_FAINT = 1e-30


class Moments(Tally):
    """Totals for every parameter."""

    SUMS = ("count", "_totals")
    BYTES = 24
    """For each weight: its totals, and the latest batches' figures."""

    def __init__(self, engine: Engine) -> None:
        session, self._batches = engine.session, engine.batches
        self.count, self._settled = 0, False
        self._totals = {
            name: _Totals(size, session.device, session.keeps_sums)
            for name, size in engine.sizes.items()
        }
        self._rounding = torch.finfo(working(session.dtype)).eps

    def add(self, pieces: Mapping[str, list[Piece]], count: int) -> None:
        """Take in `count` more gradients."""
        self.count += count
        for name, totals in self._totals.items():
            for piece in pieces[name]:
                totals.add(piece)

    def pop(self, name: str) -> tuple[Tensor, Tensor]:
        """A parameter's flat mean and variance (divisor count − 1), releasing its totals."""
        if not self._settled and any(totals.failed() for totals in self._totals.values()):
            raise Restart(self._batches.behaviour, self._batches.most, centred=True)
        self._settled = True
        mean, deviations = self._totals.pop(name).finished(self.count)
        # Equal gradients differ by rounding from one place in a batch to another.
        for m, v in _chunks(mean, deviations):
            v.div_(self.count - 1).masked_fill_(v <= (m * (4 * self._rounding)).square_(), 0)
        return mean, deviations


class _Totals(Tally):
    """One parameter's totals.

    Gradients that cover the parameter are merged about their mean. Those that touch a part of it
    go into float64 sums, in which the zeros elsewhere cost nothing.
    """

    SUMS = ("_count", "_centred", "_sums", "_recent", "_recent_count", "_additions")
    MAXIMA = ("_in_range", "_plain", "_summed")

    def __init__(self, numel: int, device: torch.device, keeps_sums: bool) -> None:
        self._numel, self._device = numel, device
        self._count = self._recent_count = self._additions = 0
        self._centred: Tensor | None = None
        self._sums: Tensor | None = None
        self._recent: Tensor | None = None  # lifted running sums, in the gradients' own type
        # Whether running sums may be kept, and be about zero; None until the gradients have told.
        self._in_range = self._plain = None if keeps_sums else False
        self._summed = False

    def _zeros(self) -> Tensor:
        return torch.zeros(2, self._numel, dtype=torch.float64, device=self._device)

    def add(self, piece: Piece) -> None:
        whole = piece.form.numel == self._numel
        for part in piece.form.parts():
            if not whole or isinstance(part, Indexed):
                self._sum(Piece(part, piece.start))
            elif self._takes_sums(part):
                self._add_sums(part)
            else:
                self._flush()  # since the mean is about to move
                self._merge(part.count, spread_of(part))

    def _takes_sums(self, form: Form) -> bool:
        if self._plain is None and self._count >= _TELLING and self._recent is None:
            self._in_range, self._plain = self._soundness(CANCELLED)
        elif self._in_range is None and self._count > 1:
            self._in_range = self._soundness(None)[0]
        return self._count > 1 and bool(self._plain or (self._in_range and not is_single_row(form)))

    def _add_sums(self, form: Form) -> None:
        assert self._centred is not None
        if self._recent is not None and self._recent.dtype != form.like.dtype:
            self._flush()
        if self._recent is None:
            self._recent = form.like.new_zeros(2, self._numel)
        sums, squares = self._recent.view(2, *form.shape)
        add_powers(form, squares, sums, None if self._plain else self._centred[0].view(form.shape))
        self._recent_count += form.count
        self._additions, self._summed = self._additions + 1, True
        if self._additions == _ADDITIONS:
            self._flush()

    def _flush(self) -> None:
        if self._recent is None or self._centred is None:
            return
        count, (mean, squares), self._recent = self._recent_count, self._recent, None
        self._recent_count = self._additions = 0
        for m, s, centre in _chunks(mean, squares, self._centred[0]):
            s.addcmul_(m.div_(count), m, value=-count)
            if not self._plain:
                m.add_(centre.to(m.dtype), alpha=LIFT)
        self._merge(count, Spread(mean, squares, self._centred.new_full((), LIFT)))

    def _soundness(self, share: float | None) -> tuple[bool, bool]:
        """Whether the deviations are in range; and also everywhere `share` of the squares."""
        assert self._centred is not None
        sound = bool(in_range(self._centred[1].max() * LIFT**2))
        if share is None or not sound:
            return sound, False
        excesses = [
            d.mul(1 - 1 / share).addcmul_(m, m, value=self._count).max()
            for m, d in _chunks(*self._centred)
        ]
        return sound, bool(torch.stack(excesses).max() * LIFT**2 < _FAINT)

    def failed(self) -> bool:
        """Whether running sums have spoiled the totals."""
        self._flush()
        if self._plain:
            return not self._soundness(CANCELLED / 4)[1]
        return self._summed and not self._soundness(None)[0]

    def before_merging(self) -> None:
        """Take the deviations about the mean of all ranks, so that they add."""
        self._flush()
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
            shift = new_mean.to(torch.float64, copy=True).mul_(unscale).sub_(mean)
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
    """Matching runs of flat tensors, short enough to stay in cache."""
    step = step_for(4, tensors[0].device, cached=True)
    if len(tensors[0]) <= step:
        return iter([tensors])
    return zip(*(tensor.split(step) for tensor in tensors))
