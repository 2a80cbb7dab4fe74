"""The per-sample gradients of one batch, and the quantities that analyses take from them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradcli.engine.chunks import Picks, pick, spans, step_for
from gradcli.engine.forms import Dense, Form
from gradcli.engine.pieces import Piece, assembled
from gradcli.precision import squared_norms

# Below this share of its terms, a squared norm from float32 has fewer than five good digits.
_CANCELLED = 3e-3
# Outside this range, float32 squares of a gradient's elements may have left the type's range.
_SMALLEST, _LARGEST = 1e-24, 1e30


@dataclass(frozen=True)
class Gradients:
    """Some samples' gradients.

    Attributes:
        positions: Each sample's position in the whole dataset.
        losses: Each sample's loss.
        columns: Per-sample facts from the loss, such as `target` and `prediction`.
        pieces: The disjoint pieces of each parameter's gradients; elements outside them are zero.
    """

    positions: list[int]
    losses: Tensor
    columns: Mapping[str, Tensor]
    pieces: dict[str, list[Piece]]

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, samples: Picks) -> "Gradients":
        """The gradients of these samples, numbered within the batch."""
        return Gradients(
            [self.positions[i] for i in samples],
            pick(self.losses, samples),
            {name: pick(column, samples) for name, column in self.columns.items()},
            self._changed(lambda form: form.take(samples)),
        )

    def double(self) -> "Gradients":
        """The same gradients, evaluated in float64."""
        return replace(self, pieces=self._changed(lambda form: form.double()))

    def pooled(self, size: int) -> "Gradients":
        """The means of each `size` consecutive samples, under the position of the first."""
        pieces = self._changed(lambda form: form.pooled(size))
        return Gradients(self.positions[::size], self.losses.view(-1, size).mean(1), {}, pieces)

    def _changed(self, change: Callable[[Form], Form]) -> dict[str, list[Piece]]:
        return {
            name: [Piece(change(piece.form), piece.start) for piece in pieces]
            for name, pieces in self.pieces.items()
        }

    def squares(self) -> Tensor:
        """Squared norms, as (samples, parameters) in float64."""
        total = self.losses.new_zeros(len(self.pieces), len(self), dtype=torch.float64)
        placed = [
            (row, piece.form) for row, pieces in enumerate(self.pieces.values()) for piece in pieces
        ]
        if placed:
            values, terms = torch.stack([form.squares() for _, form in placed], 1)
            sound = (values >= _CANCELLED * terms) & (terms > _SMALLEST) & (terms < _LARGEST)
            doubts = ~sound.cpu()
            for number in doubts.any(1).nonzero()[:, 0].tolist():
                samples = doubts[number].nonzero()[:, 0].tolist()
                values[number, samples] = _careful_squares(placed[number][1].take(samples))
            rows = torch.tensor([row for row, _ in placed], device=total.device)
            total.index_add_(0, rows, values)
        return total.T

    def screened(self, squares: Tensor) -> tuple[Picks, list[int]]:
        """The samples whose loss and `squares` are finite, and the positions of the others."""
        finite = (squares.sum(1).isfinite() & self.losses.isfinite()).tolist()
        if all(finite):
            return range(len(self)), []
        others = [position for position, fine in zip(self.positions, finite) if not fine]
        return [i for i, fine in enumerate(finite) if fine], others

    def dots(self, vector: Mapping[str, Tensor]) -> Tensor:
        """Inner products with `vector`, as (samples, parameters) in float64."""
        total = self.losses.new_zeros(len(self.pieces), len(self), dtype=torch.float64)
        for row, (name, pieces) in zip(total, self.pieces.items()):
            for piece in pieces:
                row += piece.form.dots(piece.of(vector[name]))
        return total.T

    def add_to(self, totals: Mapping[str, Tensor], weights: Tensor) -> None:
        """Add the weighted sum of the gradients to the contiguous tensors `totals`."""
        for name, total in totals.items():
            for piece in self.pieces[name]:
                piece.of(total).add_(piece.form.weighted(weights))

    def dense(self, name: str, numel: int) -> Iterator[tuple[list[int], Tensor]]:
        """A parameter's full gradients in bounded chunks of positions and (samples, numel).

        Nothing is yielded where the gradient is zero for all the samples.
        """
        if self.pieces[name]:
            for span in spans(len(self), step_for(numel, self.losses.device)):
                values = assembled(self.pieces[name], span, 0, numel)
                yield self.positions[span.start : span.stop], values

    def joined(self, sizes: Mapping[str, int], span: range, dtype: torch.dtype) -> Tensor:
        """Some samples' full gradients for the parameters of these sizes, as (samples, all)."""
        parts = [
            assembled(self.pieces[name], span, 0, size)
            if self.pieces[name]
            else self.losses.new_zeros(len(span), size, dtype=dtype)
            for name, size in sizes.items()
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _careful_squares(form: Form) -> Tensor:
    """Squared norms in float64, from the full gradient where even that cancels."""
    results = []
    for part in form.double().parts():
        values, terms = part.squares().clone()
        if not isinstance(part, Dense):
            for sample in (values < 1e-5 * terms).nonzero()[:, 0].tolist():
                values[sample] = squared_norms(part.take([sample]).dense())[0]
        results.append(values)
    return torch.cat(results)
