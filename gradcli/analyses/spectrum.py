"""`spectrum`: how sharp is this point, and which step size is stable?"""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Unpack

import numpy as np
import pandas as pd
import torch

from gradcli import ranks
from gradcli.analyses.running import analyse
from gradcli.analyses.screening import finite_positions, stop_on_nonfinite
from gradcli.analyses.sweep import swept
from gradcli.arguments import require_choice, require_count, require_fraction
from gradcli.curvature import eigen
from gradcli.curvature.guard import Guard
from gradcli.curvature.planning import vectorised_passes
from gradcli.curvature.products import Operator
from gradcli.curvature.sessions import SmoothSession
from gradcli.engine.backward import batched
from gradcli.engine.engine import Engine
from gradcli.engine.memory import require_room
from gradcli.engine.session import Run
from gradcli.engine.tally import Totals
from gradcli.errors import InputError, counted
from gradcli.loading.problem import Options, Problem
from gradcli.precision import tolerance as rounding
from gradcli.precision import working
from gradcli.result import Result

# Up to this many weights, the whole matrix costs about as many products as an iterative solver.
_DENSE = 400
# From this many, products are slow enough to settle for a residual of a thousandth.
_LARGE = 1_000_000


@swept
def spectrum(
    problem: Problem,
    top: int | None = None,
    bottom: int = 0,
    *,
    kind: str = "hessian",
    density: bool = False,
    steps: int = 64,
    probes: int = 4,
    tolerance: float | None = None,
    **options: Unpack[Options],
) -> Result:
    """Eigenvalues of the mean loss's curvature, largest first, each with its residual ‖Hv − λv‖.

    Args:
        problem: What to analyse.
        top: How many of the largest eigenvalues; by default one.
        bottom: How many of the smallest.
        kind: `hessian` or `ggn`.
        density: Instead, give the nodes and weights of the whole spectrum's density.
        steps: The density's Lanczos steps from each random start.
        probes: The density's random starts.
        tolerance: The residual to reach, relative to the size of the spectrum.
        **options: Overrides of the problem's settings.
    """
    require_choice("kind", kind, ("hessian", "ggn"))
    if density and (top or bottom):
        raise InputError("density: it makes a table of its own. Leave out --top and --bottom.")
    largest = 1 if top is None else top
    require_count("bottom", bottom, 0)
    require_count("top", largest, 0 if bottom else 1)
    require_count("steps", steps)
    require_count("probes", probes)
    if tolerance is not None:
        require_fraction("tolerance", tolerance)

    def body(engine: Engine) -> Result:
        session, size = engine.session, sum(engine.sizes.values())
        positions, notes = finite_positions(engine)
        guard, generator = Guard(engine), np.random.default_rng(session.settings.seed)
        first = min(largest, size)
        last = min(bottom, size - first)
        whole = not density and size <= max(_DENSE, 4 * (first + last))
        vectors = 4 if density else 8 * size if whole else 3 * (first + last) + 4
        require_room(
            4 * size * vectors, f"{vectors:,} vectors", "Ask for fewer, or narrow --params."
        )
        engine.reserve(32, "A product with the curvature")

        def solve(times: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            dtype = np.dtype(str(working(session.dtype)).removeprefix("torch."))
            operator = eigen.Symmetric(times, size, dtype)
            if density:
                rows = eigen.density(operator, steps, probes, generator)
                return np.arange(len(rows)), rows
            indices = np.r_[:first, size - last : size]
            if whole:
                return indices, eigen.dense_pairs(operator)[indices]
            goal = tolerance or max(rounding(session.dtype), 1e-7 if size < _LARGE else 1e-3)
            return indices, eigen.extreme_pairs(operator, first, last, goal, generator)

        with ExitStack() as stack:
            indices, rows = ranks.led(solve, _mean_curvature(engine, guard, positions, kind, stack))
        table = pd.DataFrame(rows, columns=["eigenvalue", "residual", "weight"][: rows.shape[1]])
        table.insert(0, "index", indices)
        summary = _summary(table, largest > 0, len(positions))
        return Result(table, "", summary, notes + guard.notes(), "weight" if density else None)

    return analyse(problem, options, body, per_sample=False, session_type=SmoothSession)


def _mean_curvature(
    engine: Engine, guard: Guard, positions: np.ndarray, kind: str, stack: ExitStack
) -> Callable[[np.ndarray | None], np.ndarray]:
    """Each product is a pass over the data. If that is one batch, `stack` keeps its graph."""
    session, names, size = engine.session, list(engine.sizes), sum(engine.sizes.values())
    plan, numbers = engine.batches.plan(positions), count(1)
    kept: list[tuple[Operator, int]] = []

    def times(vectors: np.ndarray | None) -> np.ndarray:
        own = None if vectors is None else torch.from_numpy(vectors)
        rows, totals = ranks.from_leader(own, session.device), Totals()

        def multiply(operator: Operator, step: int) -> None:
            parts = [batched(operator, given) for given in rows.split(step)]
            product = (parts[0] if len(parts) == 1 else torch.cat(parts)) / len(positions)
            totals.add("product", product.to(rows.dtype))

        def add(run: Run) -> None:
            if not run.losses.isfinite().all():
                stop_on_nonfinite(engine, positions, "The curvature is")
            only = len(run.group) == len(positions)
            with ExitStack() as batch:
                products = (stack if only else batch).enter_context(guard.products(run))
                pair = products.operator(kind, names), vectorised_passes(products, size)
                kept.extend([pair] * only)
                multiply(*pair)

        def work(number: int) -> None:
            return multiply(*kept[0]) if kept else engine.batches.run(plan[number], add)

        tallies = {"totals": totals, "guard": guard}
        engine.fold_units(f"product {next(numbers)}", plan, tallies, work, rows)
        total = totals.sums["product"].to(rows.dtype)
        if not total.sum().isfinite():
            stop_on_nonfinite(engine, positions, "The curvature is")
        return total.cpu().numpy()

    return times


def _summary(table: pd.DataFrame, has_largest: bool, samples: int) -> list[str]:
    values, over = table["eigenvalue"], f"Over {counted(samples, 'sample')}, the"
    largest, smallest = values.iloc[0], values.iloc[-1]
    sentences = []
    if has_largest and largest > 0:
        sentences.append(
            f"{over} largest eigenvalue is {largest:.4g}: gradient descent is stable here for "
            f"step sizes below {2 / largest:.3g}."
        )
    elif has_largest:
        sentences.append(f"{over} loss curves upward in no direction, so nothing limits the step.")
    if smallest < -table["residual"].iloc[-1] - 1e-6 * abs(largest):
        sentences.append(f"An eigenvalue of {smallest:.4g} shows that this point is not a minimum.")
    return sentences or [f"{over} smallest eigenvalue is {smallest:.4g}: no direction curves down."]
