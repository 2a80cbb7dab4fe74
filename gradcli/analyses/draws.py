"""Draws: single samples' gradients, or the mean gradients of disjoint minibatches."""

from collections.abc import Callable, Iterator
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from gradcli.analyses.screening import finite_positions, stop_on_nonfinite
from gradcli.engine.engine import Engine
from gradcli.engine.forms import Dense, spans, step_for
from gradcli.engine.gradients import Gradients
from gradcli.engine.pieces import Piece
from gradcli.engine.tally import Tallies
from gradcli.errors import InputError, counted
from gradcli.precision import working

SCOPES = ("param", "model")


class Draws:
    """The first `most` draws of `size` samples from a seeded shuffle. Every pass repeats them."""

    def __init__(self, engine: Engine, size: int, most: int | None, least: int = 2) -> None:
        self._engine, self.size = engine, size
        positions, self.notes = finite_positions(engine)
        self.count = min(len(positions) // size, most or len(positions))
        if self.count < least:
            raise InputError(
                f"This needs {counted(least, 'draw')}, but {counted(len(positions), 'sample')} at "
                f"a draw size of {size} give {self.count}. Use more samples or a smaller "
                "--draw-size."
            )
        shuffled = np.random.default_rng([engine.session.settings.seed, 1]).permutation(positions)
        self.positions = shuffled[: self.count * size]

    def stop_on_nonfinite(self) -> NoReturn:
        """Name the samples that made a result NaN or infinite."""
        stop_on_nonfinite(self._engine, np.sort(self.positions), "The result is")

    def fold(
        self,
        stage: str,
        tallies: Tallies,
        add: Callable[[Gradients], None],
        part: slice = slice(None),
    ) -> None:
        """Have `add` take this part of the draws into `tallies`, in batches and in any order.

        A minibatch stands under the position of its first sample. A loss that is not finite
        stops the run.
        """
        engine, drawn = self._engine, self.positions.reshape(self.count, self.size)[part]

        def add_finite(gradients: Gradients) -> None:
            if not gradients.losses.isfinite().all():
                self.stop_on_nonfinite()
            add(gradients)

        if self.size == 1:
            engine.fold_gradients(stage, np.sort(drawn[:, 0]), tallies, add_finite)
        else:
            engine.fold_units(
                stage, list(drawn), tallies, lambda k: add_finite(self._mean(drawn[k]))
            )

    def _mean(self, minibatch: np.ndarray) -> Gradients:
        engine = self._engine
        engine.tract.fit(minibatch)
        total = engine.total("minibatch", minibatch, whole=True)
        pieces: dict[str, list[Piece]] = {name: [] for name in engine.sizes}
        pieces |= {
            name: [Piece(Dense.of(part.view(1, *engine.session.shapes[name]) / self.size))]
            for name, part in total.sums.items()
        }
        loss = np.nan if total.nonfinite else total.loss / self.size
        losses = torch.tensor([loss], device=engine.session.device)
        return Gradients([int(minibatch[0])], losses, {}, pieces)

    def lengths(self, scope: str) -> dict[str, int]:
        """The names and lengths of the vectors that a draw consists of."""
        sizes = self._engine.sizes
        return sizes if scope == "param" else {"model": sum(sizes.values())}

    def vectors(self, gradients: Gradients, scope: str) -> Iterator[tuple[str, list[int], Tensor]]:
        """A batch's vectors in bounded chunks: their name, their positions and (draws, length)."""
        dtype = working(self._engine.session.dtype)
        for name, length in self.lengths(scope).items():
            sizes = {name: length} if scope == "param" else self._engine.sizes
            for span in spans(len(gradients), step_for(length, gradients.losses.device)):
                values = gradients.joined(sizes, span, dtype)
                yield name, gradients.positions[span.start : span.stop], values
