"""`check`: does the recipe load, and how will it be computed?"""

from typing import Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gradcli.analyses.running import analyse
from gradcli.analyses.screening import nonfinite_note
from gradcli.analyses.sweep import swept
from gradcli.arguments import require_count
from gradcli.engine.engine import Engine
from gradcli.engine.gradients import Gradients
from gradcli.engine.loop import each_sample
from gradcli.engine.session import Run
from gradcli.engine.tally import Totals
from gradcli.errors import counted
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result

# An error is relative to the parameter's gradient, or to this share of the whole model's if that
# is more: some gradients, such as an attention key bias's, are zero but for rounding.
_LEAST_SHARE = 1e-3


@swept
def check(problem: Problem, *, samples: int = 16, **options: Unpack[Options]) -> Result:
    """Each parameter's path through the engine, and its relative error against plain autograd.

    Args:
        problem: What to check.
        samples: How many samples to compare, evenly spread over the data.
        **options: Overrides of the problem's settings.
    """
    require_count("samples", samples)

    def body(engine: Engine) -> Result:
        session = engine.session
        places = np.linspace(0, len(session.positions) - 1, min(samples, len(session.positions)))
        positions = session.positions[places.round().astype(int)]
        totals = Totals()
        totals.add(
            "squares", torch.zeros(2, len(engine.sizes), dtype=torch.float64, device=session.device)
        )

        def add(run: Run) -> None:
            totals.add("shapes", [run.shown] * (run.group.positions[0] == first))
            for gradients in engine.capture.gradients(run):
                finite, others = gradients.screened(gradients.squares())
                totals.add("nonfinite", others)
                for sample in finite:
                    one = gradients.take(range(sample, sample + 1))
                    totals.add("squares", _compared(engine, run, one))
                    engine.advance(1)

        first = int(engine.batches.plan(positions)[0][0])
        engine.fold("comparing", positions, totals, add)
        errors, sizes = totals.sums["squares"].sqrt()
        scale = sizes.clamp(min=_LEAST_SHARE * sizes.norm())
        table = pd.DataFrame(
            {
                "name": list(engine.sizes),
                "numel": list(engine.sizes.values()),
                "shape": [str(list(shape)) for shape in session.shapes.values()],
                "path": list(map(engine.capture.path, engine.sizes)),
                "error": (errors / scale).where(errors != 0, 0).cpu().numpy(),
            }
        )
        ruled = table["numel"][table["path"] == "rule"].sum() / table["numel"].sum()
        summary = [
            *totals.sums["shapes"],
            f"{ruled:.1%} of {counted(table['numel'].sum(), 'weight')} are on rules. The largest "
            f"error against plain autograd, over {counted(len(positions), 'sample')}, is "
            f"{table['error'].max():.1e}.",
        ]
        notes = nonfinite_note(engine, totals.sums["nonfinite"], "They were not compared.")
        return Result(table, "", summary, notes, rank_by="error")

    return analyse(problem, options, body)


def _compared(engine: Engine, run: Run, sample: Gradients) -> Tensor:
    """(2, parameters): the squared norms of one sample's error and of its plain gradient."""
    place = run.group.positions.index(sample.positions[0])
    in_batch = engine.batches.behaviour.in_batch
    (plain,) = each_sample(engine.session, run, [place], engine.sizes, in_batch)
    squares = sample.losses.new_zeros(2, len(engine.sizes), dtype=torch.float64)
    for number, (name, size) in enumerate(engine.sizes.items()):
        difference = plain.pop(name, squares.new_zeros(1))
        squares[1, number] = difference.norm(dtype=torch.float64).square()
        for _, values in sample.dense(name, size):
            difference = values[0] - difference
        squares[0, number] = difference.norm(dtype=torch.float64).square()
    return squares
