"""`jacobian`: how sensitive are the outputs?"""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Unpack

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from gradcli.analyses.running import analyse
from gradcli.analyses.saving import Destination, TensorFile, saving
from gradcli.analyses.screening import nonfinite_note, require_some
from gradcli.analyses.sweep import swept
from gradcli.arguments import listed, require_choice
from gradcli.curvature.jacobians import Block, Jacobians
from gradcli.curvature.singular import singular_values
from gradcli.curvature.taps import JacobianSession
from gradcli.engine.engine import Engine
from gradcli.engine.memory import require_rows
from gradcli.engine.session import Session
from gradcli.engine.tally import Tally, Totals
from gradcli.errors import InputError
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result

_MOST_FEATURE_ROWS = 20_000_000


@swept
def jacobian(
    problem: Problem,
    wrt: str | None = None,
    *,
    outputs: int | Sequence[int] | None = None,
    by: str = "sample",
    save: Destination = None,
    **options: Unpack[Options],
) -> Result:
    """Each sample's Jacobian, of shape outputs + inputs, summarised as a matrix.

    Args:
        problem: What to analyse. Its loss plays no part.
        wrt: `input` (the default; for tokens, their embedding), `params`, or a module's name for
            that module's output.
        outputs: Only these of a sample's outputs, by flat index; negative ones count from the end.
        by: `sample`; `feature` for each entry's mean over the samples; or `param` for a row per
            sample and parameter, which implies `wrt="params"`.
        save: A `.safetensors` or `.npy` file for the Jacobians, sample axis first.
        **options: Overrides of the problem's settings.
    """
    require_choice("by", by, ("sample", "feature", "param"))
    asked = wrt or ("params" if by == "param" else "input")
    if by == "param" and asked != "params":
        raise InputError(f"by: param does not go with --wrt {asked}. Use --wrt params.")
    chosen = None if outputs is None else listed("outputs", outputs)
    if chosen is not None and not all(isinstance(index, Integral) for index in chosen):
        raise InputError(f"outputs: got {outputs!r}. Give whole numbers, such as 0,3,7.")

    def body(engine: Engine) -> Result:
        session = engine.session
        assert isinstance(session, JacobianSession)
        first, totals = Jacobians(engine, chosen, by != "sample" or save is not None), Totals()
        rows = _Features(session, first, chosen) if by == "feature" else _Norms(session, by)
        shapes = {name: first.outputs + shape for name, shape in first.inputs.items()}
        with saving(session, save, len(session.positions), shapes, first.outputs) as file:

            def add(block: Block) -> None:
                finite = block.matrices.sum((1, 2)).isfinite()
                bad = [p for p, fine in zip(block.positions, finite.tolist()) if not fine]
                totals.add("nonfinite", bad)
                if file is not None:
                    _write(file, session, block, first)
                rows.add(block, finite)

            first.fold({"rows": rows, "totals": totals}, add)
            nonfinite = totals.sums["nonfinite"]
            notes = nonfinite_note(
                engine, nonfinite, None if by == "feature" else "Their rows are kept.", "Jacobian"
            )
            result = rows.result()
        if session.wrt != asked:
            notes.append(
                f"The inputs are tokens, so the Jacobian is in the output of {session.wrt}."
            )
        result.notes = notes
        return result

    session_type = partial(JacobianSession, wrt=asked)
    return analyse(problem, options, body, per_sample=False, session_type=session_type)


def _write(file: TensorFile, session: Session, block: Block, first: Jacobians) -> None:
    """Shorter samples are padded with zeros to the shape of the first, the longest known."""
    places = np.searchsorted(session.positions, block.positions).tolist()
    for name, part in block.parts().items():
        shape, room = (
            block.outputs + block.inputs[name],
            first.outputs + first.inputs.get(name, (0,)),
        )
        if len(shape) != len(room) or any(size > most for size, most in zip(shape, room)):
            raise InputError(
                f"--save: the Jacobian of sample {block.positions[0]} has shape {list(shape)}, "
                f"larger than an earlier one's {list(room)}. Pad the samples to one shape."
            )
        margins = [n for size, most in zip(shape[::-1], room[::-1]) for n in (0, most - size)]
        file.write(name, places, F.pad(part.reshape(-1, *shape), margins) if any(margins) else part)


class _Norms(Tally):
    """A row per sample, or per sample and parameter."""

    SUMS = ("_figures",)

    def __init__(self, session: Session, by: str) -> None:
        self._session, self._names = session, list(session.parameters) if by == "param" else None
        shape = len(session.positions), len(self._names or [0])
        require_rows(math.prod(shape), 12, "Use --by sample, or --limit.")
        self._figures = np.zeros((*shape, 3))

    def add(self, block: Block, finite: Tensor) -> None:
        places = np.searchsorted(self._session.positions, block.positions)
        for number, matrices in enumerate(
            block.parts().values() if self._names else [block.matrices]
        ):
            columns = (
                matrices.shape[2] if self._names else sum(map(math.prod, block.inputs.values()))
            )
            threshold = max(matrices.shape[1], columns) * torch.finfo(matrices.dtype).eps
            values = singular_values(
                matrices if finite.all() else matrices.where(finite[:, None, None], 0), threshold
            )
            rank = (values > threshold * values[:, :1]).sum(1)
            figures = torch.stack([values.norm(dim=1), values[:, 0], rank], 1)
            self._figures[places, number] = figures.where(finite[:, None], np.nan).cpu().numpy()

    def result(self) -> Result:
        positions, each = self._session.positions, self._figures.shape[1]
        ids = self._session.samples.describe(positions.tolist())
        table = pd.DataFrame({"sample": positions, **ids})
        table = table.loc[table.index.repeat(each)].reset_index(drop=True)
        if self._names:
            table["name"] = self._names * len(positions)
        table[["frobenius_norm", "spectral_norm", "rank"]] = self._figures.reshape(-1, 3)
        if table["rank"].notna().all():
            table["rank"] = table["rank"].astype(np.int64)
        norms, summary = table["spectral_norm"], []
        if norms.notna().any():
            summary.append(
                f"A small change moves the outputs by up to {norms.median():.3g} times its size "
                f"for the median row, and {norms.max():.3g} times for the most sensitive, on "
                f"sample {positions[np.nanargmax(norms) // each]}."
            )
        return Result(table, summary=summary, rank_by="spectral_norm")


class _Features(Tally):
    """A row per output and input, with means over the samples."""

    SUMS = ("_sums", "_count")

    def __init__(
        self, session: JacobianSession, first: Jacobians, outputs: list[int] | None
    ) -> None:
        self._session, self._outputs, self._inputs = session, outputs, first.inputs
        shape = math.prod(first.outputs), sum(map(math.prod, first.inputs.values()))
        if math.prod(shape) > _MOST_FEATURE_ROWS:
            raise InputError(
                f"by: feature would give {math.prod(shape):,} rows. Narrow it with --outputs."
            )
        self._sums = torch.zeros(2, *shape, dtype=torch.float64, device=session.device)
        self._count = 0

    def add(self, block: Block, finite: Tensor) -> None:
        if (block.matrices.shape[1:], block.inputs) != (self._sums.shape[1:], self._inputs):
            raise InputError(
                f"by: feature needs samples of one shape, and sample {block.positions[0]} "
                "differs. Use --by sample."
            )
        matrices = block.matrices[finite]
        self._sums += torch.stack([matrices.sum(0), matrices.abs().sum(0)])
        self._count += len(matrices)

    def _features(self) -> np.ndarray:
        """The data's column names, or else flat indices, named by tensor if there are several."""
        sizes = {name: int(np.prod(shape)) for name, shape in self._inputs.items()}
        named = self._session.samples.features
        if named is not None and self._session.wrt == "input" and sizes == {"input": len(named)}:
            return np.array(named, dtype=object)
        if len(sizes) == 1:
            return np.arange(sum(sizes.values()))
        return np.array(
            [f"{name}[{i}]" for name, size in sizes.items() for i in range(size)], dtype=object
        )

    def result(self) -> Result:
        require_some(self._count)
        mean, mean_abs = (self._sums / self._count).cpu().numpy()
        features, outputs = self._features(), self._outputs or range(len(mean))
        table = pd.DataFrame(
            {
                "output": np.repeat(outputs, len(features)),
                "feature": np.tile(features, len(outputs)),
                "mean": mean.ravel(),
                "mean_abs": mean_abs.ravel(),
            }
        )
        strongest = ", ".join(map(str, features[np.argsort(-mean_abs.sum(0), kind="stable")[:5]]))
        return Result(
            table, summary=[f"The outputs are most sensitive to: {strongest}."], rank_by="mean_abs"
        )
