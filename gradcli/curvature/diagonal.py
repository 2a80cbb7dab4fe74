"""The diagonal over all the data: exact terms once, and rounds of probes until they are precise."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradcli.curvature.guard import Guard
from gradcli.curvature.planning import Job, Planner, speed
from gradcli.curvature.products import Autograd, Differences
from gradcli.curvature.terms import Diagonals, Tick, add_into, add_squares
from gradcli.engine.engine import Engine
from gradcli.engine.gradients import Gradients
from gradcli.engine.session import Run
from gradcli.engine.tally import Tally, Totals
from gradcli.loading.losses.custom import CustomLoss
from gradcli.precision import working

# A standard error from fewer independent probes than this gives intervals that are too narrow.
_STEADY = 40
# By default, the probes may take this many multiplications, within these bounds on their number.
_PROBE_BUDGET, _FEWEST, _MOST = 5e12, 4, 2000
# An error is relative to the parameter's diagonal, or to this share of the model's typical entry.
_LEAST_SHARE = 1e-3


class Diagonal(NamedTuple):
    """One parameter's mean diagonal, flat and in float64. An exact one has no probes or error."""

    values: Tensor
    probes: int = 0
    relative_stderr: float = 0.0


def empirical_fisher(engine: Engine, positions: np.ndarray) -> Iterator[tuple[str, Diagonal]]:
    """The mean of the squared per-sample gradients."""
    tally = Totals()

    def add(gradients: Gradients) -> None:
        add_squares(tally.sums, gradients.pieces, engine.sizes)

    engine.fold_gradients("squared gradients", positions, tally, add)
    totals = tally.sums
    for name in engine.sizes:
        total = totals.pop(name) if name in totals else engine.zeros([name])[name]
        yield name, Diagonal(total / len(positions))


class Curvature(Tally):
    """The diagonal of the `hessian` or the `ggn` of the mean loss over `positions`.

    Attributes:
        broken: Whether a loss that is not finite has cut the work short.
    """

    # The probes' sum over all batches, its variance over all entries, and what one probe costs.
    SUMS = ("_exact", "_probed", "_variances", "_covariance", "_cost")
    MAXIMA = ("broken", "guard")

    def __init__(self, engine: Engine, positions: np.ndarray, kind: str, method: str) -> None:
        self._engine, self._positions = engine, positions
        self._planner = Planner(engine, kind, method)
        # The Gauss-Newton matrix of a named loss needs first derivatives only.
        twice = kind == "hessian" or isinstance(engine.session.loss, CustomLoss)
        self.guard = Guard(engine) if twice or self._planner.may_multiply else None
        self.broken = False
        self._exact: Diagonals = {}
        self._probed: Diagonals = {}
        self._variances: dict[str, Tensor] = {}
        self._counts: dict[str, int] = {}
        self._probes, self._cost = 0, 0.0
        self._numbers = {name: number for number, name in enumerate(engine.sizes)}
        self._covariance = np.zeros((len(engine.sizes), len(engine.sizes)))

    def diagonals(
        self, probes: int | None, tolerance: float | None
    ) -> Iterator[tuple[str, Diagonal]]:
        """Probe until each relative standard error is within `tolerance`, or `probes` are spent.

        Without a tolerance all the probes are used; without `probes`, a cost count sets them.
        """
        batches = len(self._engine.batches.plan(self._positions))
        steady = 1 + math.ceil(_STEADY / batches)

        def within(count: int, cap: int) -> int:
            """One probe more or less than `count`, so that no round is left with a single one."""
            return cap - self._probes if count >= cap - self._probes - 1 else count

        first = within(steady, probes) if probes else within(min(steady, _FEWEST), _FEWEST)
        self._round(None, first if tolerance else probes or 0)
        affordable = _PROBE_BUDGET * speed(self._engine.session.device) / (self._cost or 1)
        cap = probes or int(np.clip(affordable, _FEWEST, _MOST))
        if self._probed and not self.broken and self._probes < min(steady, cap):
            self._round(set(self._probed), within(max(2, steady + 1 - self._probes), cap))
        while tolerance and self._probes < cap and not self.broken:
            errors = self._errors()
            active = {
                name
                for name, error in errors.items()
                if error > tolerance and self._counts[name] == self._probes
            }
            if not active:
                break
            # The error falls as the root of the probes. Aim for the parameter that is nearest.
            wanted = self._probes * ((min(errors[name] for name in active) / tolerance) ** 2 - 1)
            count = int(np.clip(1.1 * wanted, max(2, self._probes // 2), 4 * self._probes))
            self._round(active, within(count, cap))
        errors = {} if self.broken else self._errors()
        for name in () if self.broken else self._engine.sizes:
            mean = self._sum(name) / len(self._positions)
            self._exact.pop(name, None)
            self._probed.pop(name, None)
            yield name, Diagonal(mean, self._counts.get(name, 0), errors.get(name, 0.0))

    def trace_covariance(self, probes: np.ndarray) -> np.ndarray:
        """Between the parameters' estimated traces, given the probes that each had."""
        divisors = np.maximum(probes, 1) * len(self._positions)
        return self._covariance / np.outer(divisors, divisors)

    def _sum(self, name: str) -> Tensor:
        exact, probed = self._exact.get(name), self._probed.get(name)
        if probed is None:
            return self._engine.zeros([name])[name] if exact is None else exact
        return probed / self._counts[name] + (0 if exact is None else exact)

    def _errors(self) -> dict[str, float]:
        """Each estimated diagonal's standard error, relative to its own norm."""
        if not self._probed:
            return {}
        sizes = self._engine.sizes
        noises = {name: float(v) / self._counts[name] ** 2 for name, v in self._variances.items()}
        squares = {name: float(self._sum(name).norm()) ** 2 for name in sizes}
        least = _LEAST_SHARE**2 * sum(squares.values()) / sum(sizes.values())
        scales = {name: max(squares[name], least * sizes[name]) for name in noises}
        return {
            name: math.sqrt(noise / scales[name]) if scales[name] else math.inf if noise else 0.0
            for name, noise in noises.items()
        }

    def _round(self, active: set[str] | None, count: int) -> None:
        """One pass over the data: the first (`active` is None) also adds the exact terms."""
        done = self._probes
        stage = "curvature" if active is None else f"probes {done + 1} to {done + count}"

        def add(run: Run) -> None:
            self.broken = self.broken or not run.losses.isfinite().all()
            if not self.broken:
                with self.guard.products(run) if self.guard else nullcontext() as products:
                    self._add(products.run if products else run, products, active, count)

        self._engine.fold(stage, self._positions, self, add)
        self._probes += count
        self._counts |= dict.fromkeys(self._probed if active is None else active, self._probes)

    def _add(
        self, run: Run, products: Autograd | Differences | None, active: set[str] | None, count: int
    ) -> None:
        exact, probed = self._planner.plan(run, products)
        if active is not None:
            exact = []
            probed = [
                (t, kept) for t, names in probed if (kept := [n for n in names if n in active])
            ]
        each = sum(term.cost for term, _ in probed)
        self._cost += each if active is None else 0
        cost = count * each + sum(term.passes(names) * term.cost for term, names in exact)
        tick = _ticker(self._engine.advance, len(run.group), cost)
        for term, names in exact:
            add_into(self._exact, {n: d.double() for n, d in term.exact(names, tick).items()})
        self._probe(probed, count, run.group.positions[0], tick)

    def _probe(self, jobs: Sequence[Job], count: int, position: int, tick: Tick) -> None:
        """Add `count` probes of one batch. Each term's are independent of every other's."""
        session = self._engine.session
        seed = hash((session.settings.seed, position, self._probes)) % 2**63
        generator = torch.Generator(session.device).manual_seed(seed)
        for term, names in jobs:
            self._probed |= self._engine.zeros([name for name in names if name not in self._probed])
            for name in names:
                self._variances.setdefault(name, self._probed[name].new_zeros(()))
            means: Diagonals = {}
            traces = []
            for number in range(1, count + 1):
                values = term.probe(names, generator)
                values |= self._engine.zeros([name for name in names if name not in values])
                traces.append(
                    torch.stack([values[name].sum(dtype=torch.float64) for name in names])
                )
                for name in names:
                    value = values.pop(name).to(working(session.dtype))
                    mean = means.setdefault(name, value)
                    if number > 1:  # Welford's update
                        shift = (value - mean).double()
                        mean.add_(shift, alpha=1 / number)
                        weight = (number - 1) / number * count / (count - 1)
                        self._variances[name] += weight * (shift @ shift)
                tick(term.cost)
            for name, mean in means.items():
                self._probed[name].add_(mean, alpha=count)
                self._variances[name] += 0 if count > 1 else math.nan
            block = np.ix_(*[[self._numbers[name] for name in names]] * 2)
            self._covariance[block] += (
                count * torch.stack(traces, 1).cov().cpu().numpy() if count > 1 else math.nan
            )


def _ticker(advance: Callable[[int], None], samples: int, cost: float) -> Tick:
    """Turns the work done on one batch into samples done."""
    spent, shown = 0.0, 0

    def tick(work: float) -> None:
        nonlocal spent, shown
        spent += work
        done = samples if spent >= cost else int(samples * spent / cost)
        advance(done - shown)
        shown = done

    return tick
