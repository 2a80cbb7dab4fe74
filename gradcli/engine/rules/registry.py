"""What a rule is given, and the table of rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradcli.engine.forms import Form
from gradcli.engine.graph import Node
from gradcli.engine.ownership import Owners
from gradcli.precision import widened


def saved(node: Node, name: str) -> Any:
    """What autograd saved for the node's backward, under the name in torch's derivative table."""
    return _plain(getattr(node, f"_saved_{name}"))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, int) and value >= 1 << 63:
        return value - (1 << 64)  # negative integers come back unsigned
    return value.detach() if isinstance(value, Tensor) else value


@dataclass(frozen=True)
class Call:
    """One use of a weight: input number `slot` of `node`, of `shape`, given its output's `grad`."""

    node: Node
    slot: int
    shape: tuple[int, ...]
    grad: Tensor
    owners: Owners

    def saved(self, name: str) -> Any:
        return saved(self.node, name)

    def separates(self, *axes: int) -> bool:
        """Whether the samples lie along one of these axes of the output."""
        return self.owners.axis is None or self.owners.axis in axes

    def split(self, tensor: Tensor, axis: int | None = None) -> Tensor:
        """Each sample's part of `tensor`, whose rows lie along `axis` (by default, as `grad`'s)."""
        if axis is None or self.owners.axis is None:
            axis = self.owners.axis
        return widened(self.owners.split(tensor, axis))


Rule = Callable[[Call], Form | None]
"""Gives the weight's per-sample gradients, or None to leave the call to the generic path."""

RULES: dict[str, Rule] = {}


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    """Register a rule for these kinds of autograd node."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register
