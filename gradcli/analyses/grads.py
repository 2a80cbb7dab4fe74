"""`grads`: does gradient reach every layer?"""

from typing import Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gradcli.analyses.grouping import grouped
from gradcli.analyses.preconditioning import analyse_gradients
from gradcli.analyses.saving import Destination, saving
from gradcli.analyses.screening import nonfinite_note, require_some
from gradcli.analyses.sweep import swept
from gradcli.arguments import require_choice
from gradcli.engine.engine import Engine
from gradcli.errors import counted, listing
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result


@swept
def grads(
    problem: Problem, by: str = "param", *, save: Destination = None, **options: Unpack[Options]
) -> Result:
    """The gradient of the mean loss, described by parameter, by layer or for the whole model.

    Args:
        problem: What to analyse.
        by: `param`, `layer` or `model`.
        save: A `.safetensors` or `.npy` file for the gradient itself.
        **options: Overrides of the problem's settings.
    """
    require_choice("by", by, ("param", "layer", "model"))

    def body(engine: Engine) -> Result:
        session = engine.session
        positions, figures = session.positions, []
        with saving(session, save) as file:
            engine.reserve(16, "The gradient")
            total = engine.total("gradient", positions)
            require_some(total.count)
            for name in session.parameters:
                summed = total.sums.pop(name) if name in total.sums else engine.zeros([name])[name]
                grad = summed.double() / total.count
                figures.append(figures_of(session.parameters[name], grad))
                if file is not None:
                    file.write(name, [0], grad)
        result = described(engine, figures, total.loss / total.count, by)
        result.notes = nonfinite_note(engine, total.nonfinite, "They are included in the mean.")
        return result

    return analyse_gradients(problem, options, body, per_sample=False)


def figures_of(parameter: Tensor, grad: Tensor) -> Tensor:
    """What `described` needs of a parameter and its flat float64 mean gradient."""
    weight = parameter.detach().abs().double()
    counts = (grad == 0).sum(), (~grad.isfinite()).sum()
    return torch.stack([grad @ grad, weight.square_().sum(), grad.abs().max(), *counts])


def described(engine: Engine, figures: list[Tensor], loss: float, by: str) -> Result:
    """The result, from the mean loss and each parameter's figures."""
    reached = np.array([name in engine.capture.reached for name in engine.sizes])
    values = torch.stack(figures).cpu().numpy()
    norm = _table(engine, values, reached, "model").iloc[0]["grad_norm"]
    summary = [f"The mean loss is {loss:.4g}, and its gradient has norm {norm:.3g}."]
    summary.append(_reach(np.array(list(engine.sizes)), reached, values[:, 2] == 0))
    return Result(_table(engine, values, reached, by), "", summary, rank_by="grad_norm")


def _table(engine: Engine, values: np.ndarray, reached: np.ndarray, by: str) -> pd.DataFrame:
    names, numbers = grouped(engine.sizes, by)

    def summed(column: np.ndarray) -> np.ndarray:
        return np.bincount(numbers, column)

    squares, weight_squares, largest, zeros, nonfinite = values.T
    numel, max_abs = summed(np.array(list(engine.sizes.values()))), np.zeros(len(names))
    with np.errstate(invalid="ignore"):
        np.maximum.at(max_abs, numbers, largest)
    return pd.DataFrame(
        {
            "name": names,
            "numel": numel.astype(np.int64),
            "grad_norm": np.sqrt(summed(squares)),
            "weight_norm": np.sqrt(summed(weight_squares)),
            "max_abs": max_abs,
            "zero_fraction": summed(zeros) / numel,
            "nonfinite": summed(nonfinite).astype(np.int64),
            "reached": summed(reached) > 0,
        }
    )


def _reach(names: np.ndarray, reached: np.ndarray, zero: np.ndarray) -> str:
    findings = [
        f"{finding} {counted(len(chosen), 'parameter')}: {listing(chosen.tolist(), 4)}."
        for finding, chosen in (
            ("The loss never reaches", names[~reached]),
            ("The gradient is all zero for", names[reached & zero]),
        )
        if len(chosen)
    ]
    return " ".join(findings) or "Gradient reaches every parameter."
