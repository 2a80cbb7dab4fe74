"""`sample-grads`: which samples pull hardest?"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gradcli.analyses.clipping import Clipping
from gradcli.analyses.grouping import grouped, ratio
from gradcli.analyses.preconditioning import analyse_gradients
from gradcli.analyses.saving import Destination, TensorFile, saving
from gradcli.analyses.screening import nonfinite_note, require_some
from gradcli.analyses.sweep import swept
from gradcli.arguments import listed, require_choice, require_count
from gradcli.engine.chunks import spans, step_for
from gradcli.engine.engine import Engine
from gradcli.engine.gradients import Gradients
from gradcli.engine.memory import require_rows
from gradcli.engine.tally import Rows, Tally
from gradcli.errors import InputError, listing, suggestion
from gradcli.loading.problem import Options, Problem
from gradcli.precision import working
from gradcli.result import Result

_ORDER = ("sample", "id", "name", "target", "prediction", "tokens", "loss", "grad_norm", "cosine")
# For parameters this small on average, a write for each would cost more than joining them.
_NARROW = 4096
_ASCENDING = ("sample", "id", "name", "target", "prediction", "clip")


@swept
def sample_grads(
    problem: Problem,
    by: str = "sample",
    *,
    cosine: bool = False,
    top: int | None = None,
    sort: str | None = None,
    clip: float | Sequence[float] | None = None,
    save: Destination = None,
    **options: Unpack[Options],
) -> Result:
    """Each sample's loss ℓᵢ and gradient norm ‖∇ℓᵢ‖₂, in dataset order.

    Args:
        problem: What to analyse.
        by: `sample`; or `layer` or `param` for a row per sample and layer or parameter.
        cosine: Add the cosine to the mean gradient (of the layer or parameter, under `by`).
        top: Keep the first rows after sorting, by `grad_norm` unless `sort` says otherwise.
        sort: A column. Measures sort largest first and labels in ascending order, unless the
            name ends in `:asc` or `:desc`.
        clip: Instead of samples, tabulate what clipping at each of these norms does to the mean.
        save: A `.safetensors` or `.npy` file for the full gradients, sample axis first.
        **options: Overrides of the problem's settings.
    """
    require_choice("by", by, ("sample", "layer", "param"))
    if top is not None:
        require_count("top", top)
    norms = None if clip is None else listed("clip", clip)
    if norms is not None:
        if not all(isinstance(c, Real) and 0 < float(c) < math.inf for c in norms):
            raise InputError(f"clip: got {clip!r}. Give positive norms, such as 0.1,1,10.")
        if by != "sample" or cosine:
            raise InputError("clip: it makes a table of its own. Leave out --by and --cosine.")

    def body(engine: Engine) -> Result:
        session = engine.session
        rows = SampleRows(engine, by)
        clipping = None if norms is None else Clipping(engine, norms)
        with saving(session, save, len(session.positions)) as file:
            mean = _mean_gradient(engine) if cosine else None

            def add(gradients: Gradients) -> None:
                squares, first = gradients.squares(), not rows.columns
                rows.add(gradients, squares, mean)
                if clipping is not None:
                    clipping.add(gradients, squares)
                if file is not None:
                    _write(file, engine, gradients)
                if first and sort is not None:
                    _sort_key(sort, Clipping.COLUMNS if clipping else rows.names(cosine))

            tallies: dict[str, Tally] = {"rows": rows} | (
                {"clipping": clipping} if clipping else {}
            )
            engine.fold_gradients("gradients", session.positions, tallies, add)
            if clipping:
                notes = nonfinite_note(engine, rows.nonfinite)
                result = clipping.result()
                result.notes += notes
                result.summary.insert(0, rows.spread())
            else:
                result = rows.result(mean)
        return _sorted(result, sort, top)

    return analyse_gradients(problem, options, body)


def _mean_gradient(engine: Engine) -> dict[str, Tensor]:
    engine.reserve(20, "The mean gradient")
    total = engine.total("mean gradient", engine.session.positions)
    nonfinite_note(engine, total.nonfinite)
    require_some(total.count)
    return engine.direction(total.sums)


def _write(file: TensorFile, engine: Engine, gradients: Gradients) -> None:
    def rows(positions: list[int]) -> list[int]:
        return np.searchsorted(engine.session.positions, positions).tolist()

    width = sum(engine.sizes.values())
    if file.joined and width <= _NARROW * len(engine.sizes):
        for span in spans(len(gradients), step_for(width, gradients.losses.device)):
            values = gradients.joined(engine.sizes, span, working(engine.session.dtype))
            file.write(None, rows(gradients.positions[span.start : span.stop]), values)
        return
    for name, size in engine.sizes.items():
        for positions, values in gradients.dense(name, size):
            file.write(name, rows(positions), values)


class SampleRows(Rows):
    """The per-sample figures, filled in as batches arrive in any order."""

    SUMS = ("columns", "nonfinite")

    def __init__(self, engine: Engine, by: str) -> None:
        super().__init__(engine.session.positions)
        self._engine, self._session, self._by = engine, engine.session, by
        self._groups, numbers = grouped(engine.sizes, by)
        self._numbers = torch.as_tensor(numbers, device=engine.session.device)
        require_rows(len(self.positions) * len(self._groups), 10, "Use --by sample, or --limit.")
        self.nonfinite: list[int] = []

    def _by_group(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(values), len(self._groups)).index_add_(1, self._numbers, values)

    def add(self, gradients: Gradients, squares: Tensor, mean: dict[str, Tensor] | None) -> None:
        self.nonfinite += gradients.screened(squares)[1]
        figures = {
            **gradients.columns,
            "loss": gradients.losses,
            "squares": self._by_group(squares),
        }
        if mean is not None:
            figures["dots"] = self._by_group(gradients.dots(mean))
        self.put(gradients.positions, figures)

    def names(self, cosine: bool) -> list[str]:
        """The columns that the table will have."""
        present = {*self._facts(self.positions[:1]), "grad_norm"}
        present |= {"cosine"} if cosine else set()
        return [
            name for name in _ORDER if name in present or (name == "name" and self._by != "sample")
        ]

    def _facts(self, positions: np.ndarray) -> dict[str, Any]:
        samples = self._session.samples
        described = samples.describe(positions.tolist())
        if self._by != "sample":
            return {"sample": positions, **{k: v for k, v in described.items() if k == "id"}}
        facts: dict[str, Any] = {"sample": positions, **self.columns, **described}
        for name in ("target", "prediction"):
            if (
                samples.classes is not None
                and name in self.columns
                and facts[name].dtype.kind == "i"
            ):
                labels = dict(enumerate(samples.classes))
                facts[name] = [labels.get(index, str(index)) for index in facts[name].tolist()]
        return {name: facts[name] for name in _ORDER if name in facts}

    def result(self, mean: dict[str, Tensor] | None) -> Result:
        table = pd.DataFrame(self._facts(self.positions))
        norms = np.sqrt(self.columns["squares"])
        if self._by != "sample":
            table = table.loc[table.index.repeat(len(self._groups))].reset_index(drop=True)
            table["name"] = self._groups * len(norms)
        table["grad_norm"] = norms.ravel()
        if mean is not None:
            squares = torch.stack([part.double().square().sum() for part in mean.values()])
            lengths = self._by_group(squares[None]).sqrt().cpu().numpy()
            table["cosine"] = ratio(self.columns["dots"], norms * lengths).clip(-1, 1).ravel()
        notes = nonfinite_note(self._engine, self.nonfinite, "Their rows are kept.")
        return Result(table, "", [self.spread()], notes, rank_by="grad_norm")

    def spread(self) -> str:
        """A sentence on the typical and the largest norms."""
        norms = np.sqrt(self.columns["squares"].sum(1))
        finite = np.isfinite(norms)
        norms, positions = norms[finite], self.positions[finite]
        if not norms.any():
            return "No sample has a finite gradient other than zero."
        largest = pd.Series(norms).nlargest(3).index
        return (
            f"The median gradient norm is {np.median(norms):.3g} and the largest "
            f"{norms.max():.3g}. Samples that pull hardest: {listing(positions[largest].tolist())}."
        )


def _sort_key(sort: str, columns: Sequence[str]) -> tuple[str, bool]:
    """The column, and whether it ascends."""
    column, _, direction = sort.partition(":")
    if column not in columns:
        raise InputError(f"sort: there is no column {column!r}. {suggestion(column, columns)}")
    if direction:
        require_choice("sort", direction, ("asc", "desc"))
    return column, direction == "asc" if direction else column in _ASCENDING


def _sorted(result: Result, sort: str | None, top: int | None) -> Result:
    sort = sort or (result.rank_by if top else None)
    if sort is not None:
        column, ascending = _sort_key(sort, list(result.table.columns))
        # A loss or norm that is not a number matters most; a zero gradient's cosine least.
        place: Any = "first" if column in ("loss", "grad_norm") and not ascending else "last"
        result.table = result.table.sort_values(
            column, ascending=ascending, kind="stable", na_position=place, ignore_index=True
        )
        result.rank_by = None
    result.table = result.table.iloc[:top]
    return result
