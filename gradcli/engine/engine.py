"""What analyses call: passes over the samples that yield per-sample or mean gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradcli.engine.batches import Batches
from gradcli.engine.behaviour import Behaviour
from gradcli.engine.capture import Capture, counts_the_batch
from gradcli.engine.gradients import Gradients
from gradcli.engine.graph import is_opaque, walk
from gradcli.engine.loop import plain_gradients
from gradcli.engine.memory import uncounted
from gradcli.engine.passes import Passes
from gradcli.engine.preconditioner import Preconditioner, unwrap
from gradcli.engine.session import Run, Session
from gradcli.engine.tally import Tallies, Tally
from gradcli.layers.adjoint import is_adjoint
from gradcli.precision import working


@dataclass
class Total(Tally):
    """Summed gradients and losses.

    Attributes:
        sums: The flat sum for each parameter that was reached.
        count: The samples in the sums.
        nonfinite: The samples whose loss or gradient was not finite.
    """

    SUMS = ("sums", "loss", "count", "nonfinite")

    sums: dict[str, Tensor] = field(default_factory=dict)
    loss: float = 0.0
    count: int = 0
    nonfinite: list[int] = field(default_factory=list)

    def add(self, sums: dict[str, Tensor], losses: Tensor) -> None:
        """Add a batch. A lone one stays in its own type; several are summed in float64."""
        for name, term in sums.items():
            earlier = self.sums.get(name)
            self.sums[name] = term if earlier is None else earlier.double() + term
        self.loss += float(losses.detach().double().sum())
        self.count += len(losses)


class Engine:
    """Computes gradients for an open session. `gradcli.engine.tally` says how to write a pass."""

    def __init__(
        self, session: Session, behaviour: Behaviour | None, most: int, per_sample: bool
    ) -> None:
        self.session = session
        self.sizes = {name: math.prod(shape) for name, shape in session.shapes.items()}
        unwrap(session.model)
        self.probe(behaviour, most, per_sample)
        self._passes = Passes(session, self._findings)
        self.advance = self._passes.advance
        self.tract = Preconditioner(session, self.batches.behaviour, self.fold)
        self._skipped: list[int] | None = None

    def probe(self, behaviour: Behaviour | None, most: int, per_sample: bool) -> None:
        """Settle, on a few samples, how to batch the model as it now is and take it apart."""
        self.batches = Batches(self.session, behaviour, most)
        self.capture = Capture(self.session, self.batches)
        if per_sample:
            self.capture.learn()
        self.batches.probe = None

    def _findings(self) -> Tallies:
        return dict(enumerate((self.batches, self.capture, self.tract, self.session.equilibria)))

    def reserve(self, bytes_per_weight: int, what: str) -> None:
        """Make room for totals with an entry for each weight, or refuse them."""
        self.batches.budget.reserve(bytes_per_weight * sum(self.sizes.values()), what)

    def fold(
        self,
        stage: str,
        positions: np.ndarray,
        tallies: Tallies,
        add: Callable[[Run], None],
        whole: bool = False,
    ) -> None:
        """Have `add` take each batch's forward pass into `tallies`. Passes repeat exactly.

        With `whole`, the positions are one minibatch.
        """
        plan = self.batches.plan(positions, whole)
        self.fold_units(stage, plan, tallies, lambda k: self.batches.run(plan[k], add))

    def fold_units(
        self,
        stage: str,
        units: Sequence[np.ndarray],
        tallies: Tallies,
        work: Callable[[int], None],
        given: Any = None,
    ) -> None:
        """`Passes.fold`, for work that is not a batch at a time."""
        treatment = repr((self.batches.behaviour, self.session.keeps_sums))
        self._passes.fold(stage, units, tallies, work, (treatment, given))

    def fold_gradients(
        self, stage: str, positions: np.ndarray, tallies: Tallies, add: Callable[[Gradients], None]
    ) -> None:
        """Have `add` take every sample's gradient into `tallies`, a batch at a time."""

        def add_run(run: Run) -> None:
            for gradients in self.capture.gradients(run):
                add(gradients)
                self.advance(len(gradients))

        self.fold(stage, positions, tallies, add_run)

    def total(self, stage: str, positions: np.ndarray, whole: bool = False) -> Total:
        """The sum of the samples' gradients; under `skip_nonfinite`, of the finite ones.

        With `whole`, the positions are one minibatch.
        """
        total = Total()
        self.fold(stage, positions, total, lambda run: self.add_to(total, run), whole)
        return total

    def add_to(self, total: Total, run: Run) -> None:
        """Add one batch's gradients, by a plain backward pass where that is sure to be right."""
        if not (self._adds_up(run) and self._add_plainly(run, total)):
            for gradients in self.capture.gradients(run):
                self._add_by_sample(gradients, total)

    def nonfinite(self, positions: np.ndarray) -> list[int]:
        """The samples whose loss or gradient is not finite. This takes a pass."""
        return self.total("screening", positions).nonfinite

    def usable(self) -> tuple[np.ndarray, list[int]]:
        """The samples under study less those that `skip_nonfinite` leaves out, and the latter."""
        positions = self.session.positions
        if not self.session.settings.skip_nonfinite:
            return positions, []
        if self._skipped is None:
            self._skipped = self.nonfinite(positions)
        return np.setdiff1d(positions, self._skipped), self._skipped

    def _adds_up(self, run: Run) -> bool:
        """Whether one backward pass over the batch is sure to give the sum of its gradients."""
        if self.batches.behaviour.in_batch or len(run.group) == 1:
            return True
        hooks = any(parameter._backward_hooks for parameter in self.session.parameters.values())
        nodes = [node for node in walk(run.losses.grad_fn) if not is_adjoint(node)]
        custom = any(is_opaque(node) or counts_the_batch(node) for node in nodes)
        return not (hooks or custom or run.watch.hooked)

    def _add_plainly(self, run: Run, total: Total) -> bool:
        """Add the batch by one backward pass, unless something in it is not finite."""
        loss = run.losses.sum()
        with uncounted():
            sums = plain_gradients(loss, self.session.parameters, retain=True)
        self.capture.reached.update(sums)
        figures = [loss.double(), *(part.sum().double() for part in sums.values())]
        if not torch.stack(figures).isfinite().all():
            return False
        total.add(sums, run.losses)
        return True

    def _add_by_sample(self, gradients: Gradients, total: Total) -> None:
        finite, nonfinite = gradients.screened(gradients.squares())
        total.nonfinite += nonfinite
        if self.session.settings.skip_nonfinite:
            gradients = gradients.take(finite)
        if len(gradients):
            ones = gradients.losses.new_ones(len(gradients))
            sums = self.zeros([name for name, pieces in gradients.pieces.items() if pieces])
            gradients.add_to(sums, ones)
            total.add(sums, gradients.losses)

    def zeros(self, names: list[str] | None = None) -> dict[str, Tensor]:
        """Flat float64 totals for these parameters, or for all."""
        return {
            name: torch.zeros(self.sizes[name], dtype=torch.float64, device=self.session.device)
            for name in (self.sizes if names is None else names)
        }

    def direction(self, vector: dict[str, Tensor]) -> dict[str, Tensor]:
        """`vector` over all parameters, scaled to a largest element of 1, in the working type.

        Inner products with it stay in range whatever the scale of the loss.
        """
        whole = self.zeros([name for name in self.sizes if name not in vector]) | vector
        largest = torch.stack([part.abs().max().double() for part in whole.values()]).max()
        scale, dtype = largest.where(largest > 0, 1), working(self.session.dtype)
        return {name: (whole[name] / scale).to(dtype) for name in self.sizes}
