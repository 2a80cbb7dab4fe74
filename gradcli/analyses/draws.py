"""Draws: single samples' gradients, or the mean gradients of disjoint minibatches."""

from collections.abc import Callable, Iterator
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from gradcli.analyses.screening import finite_positions, stop_on_nonfinite
from gradcli.engine.behaviour import Behaviour
from gradcli.engine.chunks import spans, step_for
from gradcli.engine.engine import Engine
from gradcli.engine.forms import Dense
from gradcli.engine.gradients import Gradients
from gradcli.engine.pieces import Piece
from gradcli.engine.session import Run
from gradcli.engine.tally import Tallies
from gradcli.errors import InputError, counted
from gradcli.precision import working

SCOPES = ("param", "model")
# With fewer minibatches to a batch, a plain backward pass for each is as fast.
_POOLED = 4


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
            return
        each = self._per_batch()
        units = [drawn[span.start : span.stop].ravel() for span in spans(len(drawn), each)]

        def add_unit(number: int) -> None:
            minibatches = units[number].reshape(-1, self.size)
            if len(minibatches) == 1 or not self._added_together(units[number], add_finite):
                for minibatch in minibatches:
                    add_finite(self._mean(minibatch))

        engine.fold_units(stage, units, tallies, add_unit)

    def _per_batch(self) -> int:
        """How many minibatches to run as one batch, whose per-sample gradients are then pooled."""
        engine, batches = self._engine, self._engine.batches
        each = len(batches.plan(self.positions)[0]) // self.size
        if each < _POOLED or batches.behaviour != Behaviour() or engine.tract.lambdas:
            return 1
        return each if engine.capture.loops_none() else 1

    def _added_together(self, positions: np.ndarray, add: Callable[[Gradients], None]) -> bool:
        """False, with nothing added, if the samples' gradients did not come in one piece."""
        added = False

        def add_run(run: Run) -> None:
            nonlocal added
            if len(run.group) == len(positions):
                gradients = next(self._engine.capture.gradients(run))
                if added := len(gradients) == len(positions):
                    add(gradients.pooled(self.size))

        self._engine.batches.run(positions, add_run)
        return added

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
