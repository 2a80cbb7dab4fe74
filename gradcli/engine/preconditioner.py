"""TrAct for the length of a run, with a C that does not depend on how the samples are batched.

A chosen layer's forward pass is swapped for one whose graph holds X(C + λI)⁻¹ in place of X. Every
path of the engine then gives TrAct's gradient, for tied, reused and derived weights too.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from gradcli.engine.behaviour import Behaviour
from gradcli.engine.graph import Node, walk
from gradcli.engine.session import Run, Session
from gradcli.engine.tally import Tally, Totals
from gradcli.errors import RunError
from gradcli.layers.rows import Layer, applied, row_blocks
from gradcli.layers.tract import TrAct, damped_inverse, rerouted

_Call = tuple[str, Node, Tensor]
"""A layer's name, a node of one call's graph, and that call's input."""


def unwrap(model: torch.nn.Module) -> None:
    """Make the `TrAct` layers of a borrowed model plain: their own C is that of each batch."""
    for module in model.modules():
        if isinstance(module, TrAct):
            vars(module)["forward"] = partial(_plain, cast(Layer, module))


def _plain(layer: Layer, input: Tensor) -> Tensor:
    return applied(layer, input, layer.weight)


class Preconditioner(Tally):
    """Does nothing outside `holding`.

    Args:
        fold: `Engine.fold`.

    Attributes:
        lambdas: λ for each layer that is held.
        seen: The layers for which some pass has found rows.
    """

    MAXIMA = ("seen",)

    def __init__(self, session: Session, behaviour: Behaviour, fold: Callable[..., None]) -> None:
        self._session, self._behaviour, self._fold = session, behaviour, fold
        self._layers: Mapping[str, Layer] = {}
        self._inverses: dict[str, Tensor] = {}
        self._calls: list[_Call] | None = None
        self.lambdas: dict[str, float] = {}
        self.seen: set[str] = set()

    @contextmanager
    def holding(self, layers: Mapping[str, Layer]) -> Iterator[None]:
        """Take over these layers. They stay plain until `apply` is called."""
        self._layers = layers
        for name, layer in layers.items():
            vars(layer)["forward"] = partial(self._forward, name)
        try:
            yield
        finally:
            for layer in layers.values():
                del vars(layer)["forward"]
                unwrap(layer)
            self._layers, self._inverses = {}, {}

    def _forward(self, name: str, input: Tensor) -> Tensor:
        layer = self._layers[name]
        if not (torch.is_grad_enabled() and input.numel()):
            return _plain(layer, input)
        if self._calls is not None:
            # The alias's node shows later which graph, if any, this call belongs to.
            alias = layer.weight[...]
            self._calls.append((name, alias.grad_fn, input.detach()))
            return applied(layer, input, alias)
        if name not in self._inverses:
            return _plain(layer, input)
        inverse, dtype = self._inverses[name], layer.weight.dtype
        # The blocks keep the rows in order, but the watch would take them for a mixing of samples.
        with torch._C.DisableTorchFunction():
            blocks = [(block @ inverse).to(dtype) for block in row_blocks(layer, input)]
        return rerouted(layer, input, blocks)

    def apply(self, moments: Mapping[str, Tensor]) -> None:
        """Precondition the layers in `moments` by those C, and leave the others plain."""
        self._inverses = {
            name: damped_inverse(moment, self.lambdas[name]) for name, moment in moments.items()
        }

    def fit(self, minibatch: np.ndarray) -> None:
        """Precondition by this minibatch's own C."""
        if self._layers:
            self.apply(self.moments(minibatch, whole=True))

    def moments(self, positions: np.ndarray, whole: bool = False) -> dict[str, Tensor]:
        """Each layer's C, as (groups, width, width), over the samples whose loss is finite."""
        products, counts, calls = Totals(), Totals(), list[_Call]()

        def add(run: Run) -> None:
            for name, inputs in self._inputs(run, calls):
                for block in row_blocks(self._layers[name], inputs):
                    products.add(name, block.mT @ block)
                    counts.add(name, block.shape[1])
            calls.clear()

        self._calls = calls
        try:
            self._fold("layer inputs", positions, {0: products, 1: counts}, add, whole)
        finally:
            self._calls = None
        sums = products.sums
        for name, total in sums.items():
            if not total.isfinite().all():
                raise RunError(
                    f"tract: some inputs of {name} are not finite. "
                    "Leave their samples out with --skip-nonfinite."
                )
        self.seen.update(sums)
        return {name: total / counts.sums[name] for name, total in sums.items()}

    def _inputs(self, run: Run, calls: list[_Call]) -> Iterator[tuple[str, Tensor]]:
        """The inputs of the calls that the run's losses depend on, free of padding."""
        if not run.losses.isfinite().all():
            return
        extents = np.array(self._session.extents(run.group))
        behaviour, sizes = self._behaviour, np.unique(extents)
        if len(sizes) == 1 or behaviour.interacting or behaviour.sociable:
            nodes = walk(run.losses.grad_fn)
            yield from [(name, inputs) for name, node, inputs in calls if node in nodes]
            return
        for size in sizes:
            calls.clear()
            alike = run.group.pick(np.flatnonzero(extents == size).tolist())
            yield from self._inputs(self._session.forward(alike, watched=False), calls)
