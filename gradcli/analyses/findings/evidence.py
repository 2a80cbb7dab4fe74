"""What the checks know of a pass over the data."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradcli.curvature.sessions import with_inputs
from gradcli.engine.engine import Engine, Total
from gradcli.engine.session import Run, Session

# Beyond this, the last axis of samples that may differ in size is more likely time than features.
_MOST_FEATURES = 4096


class Signal(NamedTuple):
    """One parameter's mean gradient.

    Attributes:
        square: Its squared norm.
        nonzero: How many of its elements are not zero.
        live: For each of its first two axes, which slices along it have such an element.
    """

    square: float
    nonzero: int
    live: list[Tensor]

    @staticmethod
    def of(mean: Tensor, shape: tuple[int, ...]) -> "Signal":
        mask = (mean != 0).view(shape)
        live = [mask.movedim(axis, 0).reshape(n, -1).any(1) for axis, n in enumerate(shape[:2])]
        return Signal(float(mean.norm(dtype=torch.float64).square()), int(mask.sum()), live)


def signals_of(engine: Engine, total: Total) -> dict[str, Signal]:
    """Each parameter's signal. This uses up `total`."""
    return {
        name: Signal.of(
            (total.sums.pop(name) if name in total.sums else engine.zeros([name])[name]).double()
            / max(1, total.count),
            shape,
        )
        for name, shape in engine.session.shapes.items()
    }


class Seen:
    """What the forward passes show.

    Attributes:
        losses: Each sample's loss.
        mistaken: Whether its prediction differs from its label; true where it has no label.
        bad_inputs: Whether its inputs hold a NaN or an infinity.
        sums: By input and width, each feature's count, sum and sum of squares over finite values.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.losses = np.zeros(len(session.positions))
        self.mistaken = np.ones(len(session.positions), bool)
        self.bad_inputs = np.zeros(len(session.positions), bool)
        self.sums: dict[tuple[str, int], Tensor] = {}

    def add(self, run: Run) -> None:
        places = np.searchsorted(self._session.positions, run.group.positions)
        self.losses[places] = run.losses.detach().double().cpu().numpy()
        if "prediction" in run.columns and not run.columns["prediction"].is_floating_point():
            wrong = run.columns["prediction"] != run.columns["target"]
            self.mistaken[places] = wrong.cpu().numpy()
        one_shape = self._session.samples.extents(run.group.items) is None
        for name, values in inputs_of(run).items():
            width = values.shape[-1] if values.ndim in (2, 3) else 1
            width = width if one_shape or width <= _MOST_FEATURES else 1
            finite = values.isfinite()
            if values.shape[:1] == (len(places),):
                self.bad_inputs[places] |= ~finite.reshape(len(places), -1).all(1).cpu().numpy()
            rows = values.where(finite, 0).reshape(-1, width).double()
            sums = torch.stack(
                [finite.reshape(-1, width).sum(0), rows.sum(0), rows.square().sum(0)]
            )
            self.sums[name, width] = self.sums.get((name, width), 0) + sums


def inputs_of(run: Run) -> dict[str, Tensor]:
    """The batch's dense floating-point inputs."""
    inputs: dict[str, Tensor] = {}
    with_inputs(run.batch, inputs.setdefault)
    return {
        name: value.detach()
        for name, value in inputs.items()
        if value.layout == torch.strided and not value.is_nested and value.numel()
    }


@dataclass
class Evidence:
    """A pass over the data, in which `signals` leave out the `nonfinite` samples."""

    seen: Seen
    signals: dict[str, Signal]
    nonfinite: list[int]


def gathered(engine: Engine) -> Evidence:
    """The evidence, from one plain forward and backward pass."""
    session, total = engine.session, Total()
    seen, advance = Seen(session), engine.stage("gradient", len(session.positions))
    for run in engine.batches.runs(session.positions):
        seen.add(run)
        if not (engine._adds_up(run) and engine._add_plainly(run, total)):
            for gradients in engine.capture.gradients(run):
                engine._add_by_sample(gradients, total)
        advance(len(run.group))
        del run
    return Evidence(seen, signals_of(engine, total), total.nonfinite)
