"""`implicit`: which backward is enough for an equilibrium model?"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gradcli.analyses.running import analyse
from gradcli.analyses.screening import nonfinite_note, require_some
from gradcli.analyses.sweep import swept
from gradcli.arguments import listed
from gradcli.engine.engine import Engine
from gradcli.engine.equilibria import Equilibria, Solves
from gradcli.engine.session import Session
from gradcli.errors import InputError, RunError
from gradcli.layers.equilibrium import SOLVERS, Method
from gradcli.layers.solvers import NotConverged
from gradcli.loading.problem import Options, Problem, Settings
from gradcli.result import Result

_COLUMNS = ["method", "solver", "steps", "tau", "cosine", "norm_ratio", "relative_error"]
_COLUMNS += ["residual", "converged", "forward_evals", "backward_evals"]


@dataclass(frozen=True)
class _Gradient:
    """The flat mean gradient under one setting, with what its solves showed."""

    values: Tensor
    tally: Solves
    notes: list[str]


@swept
def implicit(
    problem: Problem,
    *,
    steps: int | Sequence[int] = (1, 2, 5, 10, 20),
    tau: float | Sequence[float] = (0.5, 1.0),
    solver: str | Sequence[str] = SOLVERS,
    cosine: float = 0.99,
    **options: Unpack[Options],
) -> Result:
    """The mean gradient under each backward, against the implicit one solved to rounding level.

    Args:
        problem: A model that holds a `FixedPoint`, or a problem with an `implicit` section.
        steps: The numbers of phantom steps to try.
        tau: The dampings to try with each.
        solver: The solvers to try the implicit backward with.
        cosine: The summary names the cheapest setting that reaches this cosine.
        **options: Overrides of the problem's settings.
    """
    if not (isinstance(cosine, Real) and 0 < cosine <= 1):
        raise InputError(f"cosine: got {cosine!r}. Give a number above 0 and at most 1.")
    settings = [Method(solver=name) for name in _listed("solver", solver)]
    settings += [
        Method("phantom", steps=count, tau=damping)
        for damping in _listed("tau", tau)
        for count in _listed("steps", steps)
    ]
    # Whichever solver converges may give the reference, so each failure moves on to the next.
    failures: list[NotConverged] = []
    for name in ("anderson", "broyden", "iterate"):
        try:
            return _compared(problem, options, Method(solver=name), settings, float(cosine))
        except NotConverged as failure:
            failures.append(failure)
    best = min(failures, key=lambda failure: failure.residual)
    error = RunError(
        "No solver converged to the equilibrium and its gradient, so there is no reference. The "
        f"best relative residual is {best.residual:.1e}. The cell may have no fixed point: check "
        "its weights, or try --dtype float64."
    )
    for note in getattr(best, "__notes__", ()):
        error.add_note(note)
    raise error


def _listed(name: str, value: Any) -> list[Any]:
    return list(dict.fromkeys(listed(name, value)))


class _Reference(Session):
    """A session that starts out on the reference method.

    Attributes:
        stated: The method that the problem states for its first equilibrium layer.
    """

    def __init__(self, problem: Problem, settings: Settings, method: Method) -> None:
        super().__init__(problem, settings, per_sample=False)
        self.stated = self._method = method

    @contextmanager
    def opened(self) -> Iterator[None]:
        with super().opened():
            if not self.equilibria.layers:
                raise InputError(
                    "implicit: the model holds no gradcli.FixedPoint. Name its equilibrium layer "
                    "in the recipe, as in implicit: {layer: deq, cell: deq.cell}."
                )
            self.stated = self.equilibria.layers[0].method
            _use(self.equilibria, self._method)
            yield


def _use(equilibria: Equilibria, method: Method) -> None:
    equilibria.tally = Solves()
    for layer in equilibria.layers:
        layer.method = method


def _compared(
    problem: Problem, options: Options, tight: Method, settings: list[Method], goal: float
) -> Result:
    def body(engine: Engine) -> Result:
        session = engine.session
        assert isinstance(session, _Reference)
        stated, equilibria = session.stated, session.equilibria
        engine.reserve(40, "The gradients to compare")
        reference = _gradient(engine, tight)
        if not reference.tally.figures:
            raise InputError("implicit.layer: the model never calls it. Name the layer in use.")
        rows = []
        for setting in settings:
            method = replace(setting, tolerance=stated.tolerance, max_steps=stated.max_steps)
            if method.backward == "phantom":
                method = replace(method, solver=tight.solver, supervise_all=stated.supervise_all)
            rows.append(_row(engine, method, reference, method == tight))
        table = pd.DataFrame(rows, columns=_COLUMNS).astype({"steps": "Int64", "tau": float})
        radii = _radii(engine, tight)
        equilibria.tally = reference.tally
        return Result(table, "", [_stability(radii), _cheapest(table, goal)], reference.notes)

    return analyse(problem, options, body, False, lambda p, s, _: _Reference(p, s, tight))


def _gradient(engine: Engine, method: Method) -> _Gradient:
    equilibria, positions = engine.session.equilibria, engine.session.positions
    _use(equilibria, method)
    total = engine.total(method.described(), positions)
    notes = nonfinite_note(engine, total.nonfinite)
    require_some(total.count)
    sums = engine.zeros() | total.sums
    values = torch.cat([part.double() for part in sums.values()]) / total.count
    return _Gradient(values, equilibria.tally, notes)


def _row(engine: Engine, method: Method, reference: _Gradient, same: bool) -> dict[str, Any]:
    phantom = method.backward == "phantom"
    row: dict[str, Any] = {"method": method.backward, "solver": method.solver}
    if phantom:
        row |= {"steps": method.steps, "tau": method.tau}
    try:
        gradient = reference if same else _gradient(engine, method)
    except NotConverged as failure:
        return row | {"residual": failure.residual, "converged": False}
    ours, exact, tally = gradient.values, reference.values, gradient.tally
    size = exact.norm().where(exact.any(), math.nan)
    products = tally.values("backward")
    return row | {
        "cosine": float((ours @ exact / (ours.norm() * size)).clamp(-1, 1)),
        "norm_ratio": float(ours.norm() / size),
        "relative_error": float((ours - exact).norm() / size),
        "residual": tally.residual,
        "converged": True,
        "forward_evals": tally.values("forward").mean(),
        "backward_evals": method.steps if phantom else 1 + products.sum() / max(1, len(products)),
    }


def _radii(engine: Engine, tight: Method) -> np.ndarray:
    equilibria, positions = engine.session.equilibria, engine.session.positions
    _use(equilibria, tight)
    equilibria.measure_radius = True
    try:
        engine.fold("spectral radius", positions, {}, lambda _: None)
    finally:
        equilibria.measure_radius = False
    return equilibria.tally.values("radius")


def _stability(radii: np.ndarray) -> str:
    sentence = (
        f"The spectral radius of the cell's Jacobian is at most {radii.max():.3g}, "
        f"with a median of {np.median(radii):.3g}."
    )
    if radii.max() < 1:
        return sentence
    return (
        f"{sentence} It is 1 or more for {np.count_nonzero(radii >= 1):,} of {len(radii):,} "
        "samples: those equilibria are unstable, so plain iteration would not reach them."
    )


def _cheapest(table: pd.DataFrame, goal: float) -> str:
    enough = table[table["cosine"] >= goal - 1e-12]
    if enough.empty:
        return f"No setting tried reaches a cosine of {goal:g}."
    row = enough.sort_values(["backward_evals", "relative_error"]).iloc[0]
    name = f"ift with {row['solver']}"
    if row["method"] == "phantom":
        name = f"phantom with steps {row['steps']} and tau {row['tau']:g}"
        name += " (the one-step gradient)" if row["steps"] == row["tau"] == 1 else ""
    return (
        f"The cheapest setting that reaches a cosine of {goal:g} is {name}: cosine "
        f"{row['cosine']:.4f} and norm ratio {row['norm_ratio']:.3g}, with backward_evals "
        f"{row['backward_evals']:.3g}."
    )
