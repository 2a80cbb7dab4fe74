"""A session's equilibrium layers: the model's own `FixedPoint`s, and the `implicit` section's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._pytree import tree_map_only

from gradcli.arguments import require_choice
from gradcli.engine.rewrites import Plain
from gradcli.engine.standin import StandIn
from gradcli.engine.tally import Tally
from gradcli.engine.watch import Watch
from gradcli.errors import InputError
from gradcli.layers.equilibrium import Equilibrium, Method, Step
from gradcli.layers.fixed_point import FixedPoint, at_each_state
from gradcli.layers.linearised import Linearised
from gradcli.layers.solvers import Solution, Solver
from gradcli.loading.samples import Batch

_KEYS = ("layer", "cell", *(key.name for key in fields(Method)))
_NOTABLE_DISTANCE = 0.01


@dataclass
class Solves(Tally):
    """What the solves have shown.

    Attributes:
        residual: The largest relative residual of any solve.
        figures: For `forward` and `backward` (evaluations) and `radius`, each sample's largest.
    """

    MAXIMA = ("residual", "figures")

    residual: float = 0.0
    figures: dict[str, dict[int, float]] = field(default_factory=dict)

    def add(self, name: str, positions: list[int], values: Tensor) -> None:
        """Where the rows are not the samples, each sample is given the largest value."""
        each = values if len(values) == len(positions) else values.max().expand(len(positions))
        known = self.figures.setdefault(name, {})
        for position, value in zip(positions, each.tolist()):
            known[position] = max(value, known.get(position, 0))

    def values(self, name: str) -> np.ndarray:
        return np.array(list(self.figures.get(name, {}).values()))


class _Followed(Equilibrium):
    """Reports its solves to the session's tally."""

    def __init__(self, method: Method, owner: "Equilibria") -> None:
        super().__init__(method)
        self._owner = owner

    @contextmanager
    def solving(self) -> Iterator[None]:
        # The watch would count every iteration towards the batch's memory and trace.
        modes = _get_current_function_mode_stack()
        with ExitStack() as stack:
            for _ in modes:
                stack.enter_context(_pop_mode_temporarily())
            for mode in modes:
                stack.enter_context(Plain() if isinstance(mode, Watch) else mode)
            yield

    def reporter(self, stage: str) -> Callable[[Solution], None]:
        tally, positions = self._owner.tally, self._owner.positions

        def report(solution: Solution) -> None:
            tally.residual = max(tally.residual, float(solution.residual.nan_to_num(0).max()))
            tally.add(stage, positions, solution.evaluations)

        return report

    def linearised(self, step: Step, point: Tensor, solver: Solver) -> Linearised:
        linear, owner = super().linearised(step, point, solver), self._owner
        if owner.measure_radius:
            with self.solving():
                owner.tally.add("radius", owner.positions, linear.spectral_radius())
        return linear


class Equilibria(Tally):
    """Takes over a borrowed model's equilibrium layers; giving the model back restores them.

    Attributes:
        positions: The samples of the present batch.
        measure_radius: Whether `ift` layers also tally their spectral radius.
    """

    MAXIMA = ("tally", "_stand_in")

    def __init__(self, model: nn.Module, section: Mapping[str, Any] | None) -> None:
        self._model = model
        self.layers: list[Equilibrium] = []
        self.tally = Solves()
        self.positions: list[int] = []
        self.measure_radius = False
        self._stand_in: StandIn | None = None
        changes = _checked(section)
        layer, cell = (self._module(key, changes.pop(key, None)) for key in ("layer", "cell"))
        for module in model.modules():
            if isinstance(module, FixedPoint):
                own = changes if layer in (None, module) else {}
                module.equilibrium = self._follow(replace(module.equilibrium.method, **own))
        if layer is not None and not isinstance(layer, FixedPoint):
            self._stand_in = StandIn(model, layer, cell, self._follow(Method(**changes)))
            vars(layer)["forward"] = self._stand_in
        if section is not None and not self.layers:
            raise InputError(
                "implicit.layer: missing, and the model holds no gradcli.FixedPoint. "
                "Name the module that returns the equilibrium."
            )

    def outputs(
        self, call: Callable[[Batch], Any], batch: Batch, positions: list[int], device: torch.device
    ) -> list[Any]:
        """The model's output; under `supervise_all`, one for each state."""
        self.positions = positions
        if not any(layer.method.supervise_all for layer in self.layers):
            return [call(batch)]

        def on_copies() -> Any:
            args, kwargs = tree_map_only(Tensor, torch.clone, (batch.args, batch.kwargs))
            return call(replace(batch, args=args, kwargs=kwargs))

        buffers = self._model.buffers() if self._model.training else ()
        return at_each_state(self.layers, on_copies, device, buffers)

    def notes(self) -> list[str]:
        """How the equilibria were computed, and whether the user's layer agrees."""
        if not self.layers:
            return []
        if not self.tally.figures:
            return ["The model never called its equilibrium layer."]
        methods = "; ".join(dict.fromkeys(layer.method.described() for layer in self.layers))
        notes = [f"Equilibrium by {methods}. The largest residual is {self.tally.residual:.1e}."]
        distance = self._stand_in.distance if self._stand_in else 0
        if distance > _NOTABLE_DISTANCE:
            notes.append(
                f"The layer's own output is up to {distance:.0%} away from the equilibrium used "
                "here. Its solver may stop early, the cell may have several fixed points (try "
                "implicit.solver=iterate), or the layer may compute more than the cell's."
            )
        return notes

    def _follow(self, method: Method) -> Equilibrium:
        self.layers.append(_Followed(method, self))
        return self.layers[-1]

    def _module(self, key: str, name: str | None) -> nn.Module | None:
        if name is None:
            return None
        named = self._model.named_modules(remove_duplicate=False)
        modules = {path or "(root)": module for path, module in named}
        require_choice(f"implicit.{key}", name or "(root)", tuple(modules))
        return modules[name or "(root)"]


def _checked(section: Mapping[str, Any] | None) -> dict[str, Any]:
    if section is None:
        return {}
    if not isinstance(section, Mapping):
        raise InputError(f"implicit: got {section!r}. Give keys, such as {{'layer': 'deq'}}.")
    for key in section:
        require_choice("implicit", key, _KEYS)
    return {key: value for key, value in section.items() if value is not None}
