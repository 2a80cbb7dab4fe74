"""gradcli's solver and backward, standing in for those of a user's own equilibrium layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.engine.tally import Tally
from gradcli.errors import InputError
from gradcli.layers.equilibrium import Equilibrium, rewinder
from gradcli.layers.fixed_point import zeros_like_first
from gradcli.layers.updates import over, row_norms
from gradcli.precision import widened

State = Tensor | Sequence[Tensor]


class StandIn(Tally):
    """Takes the place of a layer's `forward`.

    The layer's own `forward` still runs, to show what it returns around the state, and the state
    in that is compared with ours and replaced.

    Attributes:
        distance: The furthest that the layer's own state has been from ours for any sample.
    """

    MAXIMA = ("distance",)

    def __init__(
        self, model: nn.Module, layer: nn.Module, cell: nn.Module | None, equilibrium: Equilibrium
    ) -> None:
        self._model, self._own, self._cell = model, layer.forward, cell
        self._equilibrium = equilibrium
        self.distance = 0.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cell, start = self._system(args, kwargs)
        buffers = list(self._model.buffers()) if self._model.training else []
        rewind = rewinder(_packed(start).device, buffers)
        with self._equilibrium.solving():
            own = self._own(*args, **kwargs)
        rewind()
        state = self._solved(cell, start, buffers)
        result = self._with_state(own, state)
        if result is None:
            raise InputError(
                f"implicit.layer: it returns a {type(own).__name__} with nothing shaped like the "
                "cell's state in it. Name the module that returns the equilibrium itself."
            )
        return result

    def _system(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Callable[..., State], State]:
        """The map and its starting state, for either way of calling a layer."""
        inputs, cell = [*args, *kwargs.values()], self._cell
        if len(inputs) > 1 and callable(inputs[0]) and _is_state(inputs[1]):
            return inputs[0], inputs[1]
        if cell is None:
            raise InputError(
                "implicit.cell: missing, and the layer is not called as layer(f, z0). "
                "Name the module that is called as cell(z, *layer_inputs)."
            )
        return lambda z: cell(z, *args, **kwargs), zeros_like_first(inputs)

    def _solved(self, cell: Callable[..., Any], start: State, buffers: list[Tensor]) -> State:
        if isinstance(start, Tensor):
            return self._equilibrium(cell, start, buffers)
        unpacked = partial(_unpacked, like=start)
        return unpacked(
            self._equilibrium(lambda z: _packed(cell(*unpacked(z))), _packed(start), buffers)
        )

    def _with_state(self, own: Any, state: State, last: bool = True) -> Any:
        """`own` with the state replaced: throughout a list, or at its first place in a tuple."""
        if _is_state(own) and _shapes(own) == _shapes(state):
            if last:
                with self._equilibrium.solving():
                    self.distance = max(self.distance, _distance(own, state))
            return state if isinstance(own, Tensor) else type(own)(state)
        if not isinstance(own, tuple | list | dict):
            return None
        items: Any = own.copy() if isinstance(own, dict) else list(own)
        places = list(own) if isinstance(own, dict) else range(len(own))
        found = False
        # A list is a trajectory, whose last state is the one to measure.
        for place in reversed(places) if isinstance(own, list) else places:
            if (isinstance(own, list) or not found) and (
                item := self._with_state(items[place], state, last and not found)
            ) is not None:
                items[place], found = item, True
        if not found:
            return None
        return getattr(own, "_make", tuple)(items) if isinstance(own, tuple) else items


def _distance(own: State, ours: State) -> float:
    """The largest distance between a sample's two states, relative to our state's size."""
    first, second = (torch.atleast_1d(widened(_packed(s).detach())) for s in (own, ours))
    gap, size = (row_norms(part.reshape(len(part), -1)) for part in (first - second, second))
    return float(over(gap, size).max())


def _is_state(value: Any) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    return bool(parts) and all(isinstance(part, Tensor) for part in parts)


def _shapes(state: State) -> object:
    return state.shape if isinstance(state, Tensor) else [part.shape for part in state]


def _packed(state: State) -> Tensor:
    """A state of several tensors as one, with a row per sample."""
    if isinstance(state, Tensor):
        return state
    return torch.cat([part.reshape(len(part), -1) for part in state], 1)


def _unpacked(rows: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = rows.split([part[0].numel() for part in like], 1)
    return [part.reshape(model.shape).clone() for part, model in zip(parts, like)]
