"""Curvature and Jacobians for a survey: on all the data where that is cheap, else on a stated part.

Costs are counts of multiplications, not times, so that runs repeat.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, cast

import numpy as np
import pandas as pd

from gradcli.analyses.grouping import grouped
from gradcli.analyses.hessian_diag import hessian_diag
from gradcli.analyses.jacobian import jacobian
from gradcli.analyses.running import analyse
from gradcli.curvature.planning import speed
from gradcli.curvature.products import real_size
from gradcli.curvature.structure import NODE_COST, curved, work
from gradcli.curvature.taps import JacobianSession
from gradcli.engine.engine import Engine
from gradcli.engine.graph import Graph, walk
from gradcli.engine.session import Run, Session
from gradcli.errors import counted
from gradcli.layers.adjoint import is_adjoint
from gradcli.loading.losses.base import main_tensor
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result

# For each analysis: 10 to 20 seconds on two processor cores.
BUDGET = 5e11
# Solving for an equilibrium takes some algebra for each sample, besides the passes.
_SOLVER_COST = 5e6
_FEWEST_SAMPLES = 4
_PROBES, _OUTPUTS = 4, 10
_ENOUGH_PROBES, _PROBES_FOR_TRACES = 200, 32
# All the outputs are kept if that leaves this many samples.
_ENOUGH_SAMPLES = 64
_LARGEST_JACOBIAN = 1 << 24

_Narrowing = dict[str, Any]


def affordable_hessian(problem: Problem, options: Options) -> Result:
    """`hessian_diag` by layer."""
    narrowing = _planned(problem, options, _hessian_plan, Session)
    tolerance = 0.1 if narrowing else None  # keeps the note on entries that are mostly noise
    result = hessian_diag(problem, by="layer", tolerance=tolerance, **options | narrowing)
    return _stated(result, "hessian-diag --by layer", narrowing)


def affordable_jacobian(problem: Problem, options: Options) -> Result:
    """`jacobian` by sample."""
    narrowing = _planned(problem, options, _jacobian_plan, partial(JacobianSession, wrt="input"))
    return _stated(jacobian(problem, **options | narrowing), "jacobian", narrowing)


def _planned(
    problem: Problem, options: Options, plan: Callable[[Engine, Run], _Narrowing], session_type: Any
) -> Any:
    """The options that `plan` narrows, given the forward pass of a sample of typical length."""
    narrowing: _Narrowing = {}

    def body(engine: Engine) -> Result:
        session = engine.session
        positions, lengths = session.positions, session.samples.lengths
        if lengths is not None:
            distances = abs(lengths[positions] - lengths[positions].mean())
            positions = positions[np.argsort(distances, kind="stable")]
        group = session.read(positions[: 1 + engine.batches.behaviour.sociable].tolist())
        narrowing.update(plan(engine, session.forward(group, watched=False)))
        return Result(pd.DataFrame())

    analyse(problem, options, body, per_sample=False, session_type=session_type)
    return narrowing


def _pass_cost(run: Run) -> float:
    nodes = walk(run.losses.grad_fn)
    cost = work(nodes) / len(run.group)
    return cost + _SOLVER_COST if any(map(is_adjoint, nodes)) else cost


def _samples_within(session: Session, each: float) -> int:
    count = int(BUDGET * speed(session.device) / max(1, each))
    return min(max(_FEWEST_SAMPLES, count), len(session.positions))


def _hessian_plan(engine: Engine, run: Run) -> _Narrowing:
    """A probe takes two passes for each layer in which the outputs are not piecewise linear.

    The Gauss-Newton part takes some for each output, or is probed too if those are many.
    The exact diagonal takes at most two for each weight of those layers.
    """
    session, scores = engine.session, main_tensor(run.output)
    scores = run.losses if scores is None else scores
    graph = Graph(scores.reshape(-1), session.parameters)
    bent = list(compress(graph.leaves.values(), curved(graph.nodes, list(graph.leaves))))
    outputs, cost = scores.numel() // len(run.group), _pass_cost(run)
    probe = 2 * len(grouped(bent, "layer")[0]) + 5 * (outputs > 32)
    once = 3 * outputs * (outputs <= 32)
    count = _samples_within(session, cost * (once + _PROBES * probe))
    # `auto` would spend a budget of its own on exact entries, however few the samples or probes.
    if count < len(session.positions):
        return {"limit": count, "probes": _PROBES, "method": "estimate"}
    left = BUDGET * speed(session.device) / (cost * count + NODE_COST * len(graph.nodes)) - once
    probes = max(_PROBES, int(left / probe)) if probe else _ENOUGH_PROBES
    if bent and 2 * sum(engine.sizes[name] for name in bent) > left:
        return {"probes": min(probes, _PROBES_FOR_TRACES), "method": "estimate"}
    return {"probes": probes} if probes < _ENOUGH_PROBES else {}


def _jacobian_plan(engine: Engine, run: Run) -> _Narrowing:
    """A pass for each output or each input, whichever are fewer, and then the singular values."""
    session, logits, size = cast(JacobianSession, engine.session), run.output.logits, len(run.group)
    rows, columns = logits.numel() // size, sum(map(real_size, run.output.taps.values())) // size
    one_pass = _pass_cost(run)
    if session.wrt != "input" or engine.batches.behaviour.interacting:  # a sample at a time
        batch = engine.batches.plan(session.positions)[0]
        one_pass *= len(batch) if engine.batches.behaviour.interacting else 1
        one_pass += NODE_COST * len(walk(run.losses.grad_fn))

    def samples(outputs: int) -> int:
        return _samples_within(session, min(outputs, columns) * (one_pass + outputs * columns))

    narrowing: _Narrowing = {}
    enough = min(_ENOUGH_SAMPLES, len(session.positions))
    costly = min(rows, columns) * one_pass * enough > BUDGET * speed(session.device)
    if rows > _OUTPUTS and (costly or rows * columns > _LARGEST_JACOBIAN):
        # Samples that differ in length all have a last position.
        span = rows if session.samples.extents(run.group.items) is None else logits.shape[-1]
        chosen = np.random.default_rng(session.settings.seed).permutation(span)[:_OUTPUTS]
        narrowing["outputs"] = (np.sort(chosen) - (span if span < rows else 0)).tolist()
        rows = len(chosen)
    if samples(rows) < len(session.positions):
        narrowing["limit"] = samples(rows)
    return narrowing


def _stated(result: Result, command: str, narrowing: _Narrowing) -> Result:
    parts, words = [], [command]
    for name, noun in (("limit", "sample"), ("outputs", "output"), ("probes", "probe")):
        if name in narrowing:
            values = np.atleast_1d(narrowing[name])
            count = counted(len(values) if name == "outputs" else values[0], noun)
            parts.append(f"at most {count}" if name == "probes" else f"{count} chosen by the seed")
            words.append(f"--{name}={','.join(map(str, values))}")
    if "method" in narrowing:
        words.append(f"--method {narrowing['method']}")
    if parts:
        result.notes.append(
            f"To bound its cost, this uses {' and '.join(parts)}, as in: gradcli {' '.join(words)}"
        )
    return result
