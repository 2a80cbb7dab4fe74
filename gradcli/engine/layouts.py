"""When to measure who owns each row, and when an earlier measurement still holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradcli.engine.graph import Edge, SiteKey
from gradcli.engine.ownership import Fits, Measured, Owners, Regular, digits, measure
from gradcli.engine.session import Run

Port = tuple[SiteKey, int]
"""One output of a site, named alike in every batch."""

_Known = dict[Port, tuple[Fits, Any]]
"""The layouts that fit so far, with the shapes of the inputs on which they did."""

_TRACES = 32
# Work, in bytes touched, spent on measuring layouts that were expected to hold.
AUDIT_BUDGET = 30_000_000
_CALL_BYTES = 40_000


class Layouts:
    """The regular layouts seen so far, by the trace of calls that led to them.

    A layout is reused only if the batch made the same calls, Python read the same numbers from
    it, and nothing in it can have moved rows by their values. Batches cheap enough to fit a fixed
    budget are measured regardless; one surprise, and all later ones are too.
    """

    def __init__(self, weight_bytes: int) -> None:
        self._known: dict[int, _Known] = {}
        self._weight_bytes = weight_bytes
        self._audit = AUDIT_BUDGET
        self._trusted = True

    def owners(
        self,
        run: Run,
        ports: Mapping[Edge, Port],
        grads: Mapping[Edge, Tensor],
        backward: Callable[[Sequence[Edge], Tensor], Sequence[Tensor]],
    ) -> dict[Edge, Owners | None]:
        """The owners of each gradient's rows, or None where samples share rows.

        A gradient found to be all zero is left out.
        """
        count = len(run.group)
        if count == 1:
            return dict.fromkeys(grads, Regular(1))
        known, learns = self._layouts_like(run, ports, pairs=False), count > 2
        if not (known or learns) and any(self._known.values()):
            # Two samples show too little for other sizes, or of a model not yet seen to be regular.
            known, learns = self._layouts_like(run, ports, pairs=True), True
        owners: dict[Edge, Owners | None] = {}
        for edge, grad in grads.items():
            fits, shapes = known.get(ports[edge], ((), None))
            if len(fits) == 1:
                layout = Regular(count, *next(iter(fits)))
                if expected := layout.resized(grad.shape, count, shapes == run.shapes):
                    owners[edge] = expected
        audited = bool(owners) and self._affords_audit(run)
        open_edges = [edge for edge in grads if audited or edge not in owners]
        if open_edges:
            nonzero = torch.stack([grads[edge].any() for edge in open_edges]).tolist()
            open_edges = [edge for edge, any_at_all in zip(open_edges, nonzero) if any_at_all]
        if open_edges:
            found = measure(
                [grads[edge] for edge in open_edges],
                lambda weights: backward(open_edges, weights),
                count,
                run.watch.precision,
            )
            for edge, result in zip(open_edges, found):
                if edge in owners and _contradicts(result, owners[edge]):
                    self._trusted = False
                owners[edge] = result.owners if result else None
                if result and result.fits and learns:
                    # Where most rows are zero, it can take two batch sizes to tell layouts apart.
                    earlier, shapes = known.get(ports[edge], (result.fits, run.shapes))
                    common = earlier & result.fits if shapes == run.shapes else None
                    if result.reusable or len(earlier) > 1:
                        known[ports[edge]] = common or result.fits, run.shapes
        return owners

    def _layouts_like(self, run: Run, ports: Mapping[Edge, Port], pairs: bool) -> _Known:
        if run.watch.volatile or not self._trusted:
            return {}
        trace = hash((pairs, *run.watch.trace, *ports.values()))
        self._known[trace] = known = self._known.pop(trace, {})
        if len(self._known) > _TRACES:
            del self._known[next(iter(self._known))]
        return known

    def _affords_audit(self, run: Run) -> bool:
        passes = digits(len(run.group), run.watch.precision)[1]
        cost = passes * (self._weight_bytes + _CALL_BYTES * len(run.watch.trace))
        if cost + 4 * passes * run.watch.footprint > self._audit:
            return False
        cost += 4 * passes * run.footprint()
        self._audit -= cost
        return self._audit >= 0


def _contradicts(found: Measured | None, expected: Owners | None) -> bool:
    if found is None or not isinstance(found.owners, Regular):
        return True
    return found.reusable and found.owners != expected
