"""Telling dead units from those that only wait behind a zero-initialised layer.

LoRA's B, a zeroed last norm in a residual block and a zeroed head all block the gradient until
they have moved. So they are moved, and the gradient is measured again.
"""

import numpy as np
import torch
from torch import nn

from gradcli.analyses.findings.evidence import Signal, signals_of
from gradcli.engine.borrow import borrowed
from gradcli.engine.engine import Engine

_SAMPLES = 127
_STEP = 0.01
_MOST_STEPS = 8


def woken(engine: Engine, positions: np.ndarray) -> tuple[list[dict[str, Signal]], list[str]]:
    """The gradient on some samples before any step and after each, and the weights that moved.

    An odd number of samples also shows units whose gradients cancel over symmetric data.
    """
    session = engine.session
    count = min(_SAMPLES, len(positions) - (len(positions) > 2 and len(positions) % 2 == 0))
    chosen = np.sort(np.random.default_rng(session.settings.seed).choice(positions, count, False))
    zeros = {
        name: parameter
        for name, parameter in session.parameters.items()
        if not (name.endswith("bias") or parameter.is_complex() or parameter.any())
    }
    known: list[dict[str, Signal]] = []
    stepped: list[str] = []
    with borrowed(nn.ParameterList(zeros.values()), torch.clone):
        for step in range(_MOST_STEPS + 1):
            total = engine.total(f"dead units, step {step}", chosen)
            moving = [name for name in zeros if name in total.sums and total.sums[name].any()]
            for name in moving:
                move = total.sums[name].sign().nan_to_num_().view(session.shapes[name])
                zeros.pop(name).data.sub_(_STEP * move)
            known.append(signals_of(engine, total))
            stepped += moving
            if not moving:
                break
    return known, stepped
