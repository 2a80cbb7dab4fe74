"""What the checks know of a pass over the data."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcli.curvature.sessions import with_inputs
from gradcli.engine.engine import Engine, Total
from gradcli.engine.session import Run, Session
from gradcli.engine.tally import Rows
from gradcli.loading.items import is_real, mapped
from gradcli.loading.losses.base import main_tensor
from gradcli.loading.samples import Batch

# Beyond this, the last axis of samples that may differ in size is more likely time than features.
_MOST_FEATURES = 4096


class Tolerant(Session):
    """A loss that refuses a NaN, as `BCELoss` does, gives NaN for that sample instead."""

    def _losses(self, output: Any, batch: Batch) -> Tensor:
        try:
            return super()._losses(output, batch)
        except (RuntimeError, ValueError):
            scores = main_tensor(output)
            if scores is None or scores.numel() % batch.size or not scores.isnan().any():
                raise
        mended = mapped(lambda part: part.nan_to_num(0.5) if is_real(part) else part, output)
        spoiled = scores.isnan().reshape(batch.size, -1).any(1)
        return super()._losses(mended, batch).masked_fill(spoiled, torch.nan)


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


class Seen(Rows):
    """What the forward passes show.

    Attributes:
        columns: Each sample's `loss`; whether it is `mistaken`, which is true where it has no
            label; and whether it has a `bad_input`, a NaN or an infinity.
        sums: By input and width, each feature's count, sum and sum of squares over finite values.
    """

    SUMS = ("columns", "sums")

    def __init__(self, session: Session) -> None:
        super().__init__(session.positions)
        self._samples = session.samples
        self.sums: dict[tuple[str, int], Tensor] = {}

    def add(self, run: Run) -> None:
        bad = torch.zeros_like(run.losses, dtype=torch.bool)
        prediction = run.columns.get("prediction")
        labelled = prediction is not None and not prediction.is_floating_point()
        mistaken = run.columns["prediction"].ne(run.columns["target"]) if labelled else ~bad
        one_shape = self._samples.extents(run.group.items) is None
        for name, values in inputs_of(run).items():
            width = values.shape[-1] if values.ndim in (2, 3) else 1
            width = width if one_shape or width <= _MOST_FEATURES else 1
            finite = values.isfinite()
            if values.shape[:1] == bad.shape:
                bad |= ~finite.reshape(len(bad), -1).all(1)
            rows = values.where(finite, 0).reshape(-1, width).double()
            sums = [finite.reshape(-1, width).sum(0), rows.sum(0), rows.square_().sum(0)]
            self.sums[name, width] = self.sums.get((name, width), 0) + torch.stack(sums)
        columns = {"loss": run.losses.detach(), "mistaken": mistaken, "bad_input": bad}
        self.put(run.group.positions, columns)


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
    seen, total = Seen(engine.session), Total()

    def add(run: Run) -> None:
        engine.add_to(total, run)
        seen.add(run)

    engine.reserve(16, "The gradient")
    engine.fold("gradient", seen.positions, {"seen": seen, "total": total}, add)
    return Evidence(seen, signals_of(engine, total), total.nonfinite)
