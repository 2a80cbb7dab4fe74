"""What clipping each sample's gradient does to their mean."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gradcli.analyses.grouping import ratio
from gradcli.analyses.screening import require_some
from gradcli.engine.chunks import pick
from gradcli.engine.engine import Engine
from gradcli.engine.gradients import Gradients
from gradcli.engine.tally import Tally
from gradcli.result import Result

_FAITHFUL = 0.9


class Clipping(Tally):
    """Accumulates Σ gᵢ and, for each norm C, Σ min(1, C/‖gᵢ‖) gᵢ."""

    COLUMNS = ("clip", "clipped_fraction", "cosine", "norm_ratio")
    SUMS = ("_plain", "_clipped", "_exceeding", "_count")

    def __init__(self, engine: Engine, norms: Sequence[float]) -> None:
        engine.reserve(8 * (2 + len(norms)), f"The sums for {len(norms)} clipping norms")
        self._norms = torch.tensor(norms, dtype=torch.float64, device=engine.session.device)
        self._plain = engine.zeros()
        self._clipped = {number: engine.zeros() for number in range(len(norms))}
        self._exceeding = torch.zeros_like(self._norms)
        self._count = 0

    def add(self, gradients: Gradients, squares: Tensor) -> None:
        """Take in the samples that are finite."""
        finite, _ = gradients.screened(squares)
        if not finite:
            return
        gradients, norms = gradients.take(finite), pick(squares, finite).sum(1).sqrt()
        gradients.add_to(self._plain, torch.ones_like(norms))
        for sums, limit in zip(self._clipped.values(), self._norms):
            gradients.add_to(sums, (limit / norms).clamp(max=1))
        self._exceeding += (norms > self._norms[:, None]).sum(1)
        self._count += len(norms)

    def result(self) -> Result:
        require_some(self._count)
        plain = np.sqrt(_dot(self._plain, self._plain))
        lengths = np.sqrt([_dot(sums, sums) for sums in self._clipped.values()])
        dots = np.array([_dot(sums, self._plain) for sums in self._clipped.values()])
        columns = (
            self._norms.cpu().numpy(),
            self._exceeding.cpu().numpy() / self._count,
            ratio(dots, lengths * plain).clip(-1, 1),
            ratio(lengths, plain),
        )
        table = pd.DataFrame(dict(zip(self.COLUMNS, columns)))
        faithful = table["clip"][table["cosine"] >= _FAITHFUL]
        keeps = f"keeps the mean gradient's direction to a cosine of {_FAITHFUL}."
        if faithful.empty:
            return Result(table, summary=[f"None of these norms {keeps}"])
        return Result(table, summary=[f"{faithful.min():g} is the smallest of these that {keeps}"])


def _dot(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    return float(torch.stack([first[name] @ second[name] for name in first]).sum())
