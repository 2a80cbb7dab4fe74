"""Finding, in the autograd graph of a batch, the operations at which data meets a weight.

A *weight* is a parameter or a tensor computed from parameters alone. A *site* is a node that takes
a weight and whose output depends on the samples. Autograd records every use of a parameter, so
cutting the graph at the sites leaves none out. Which nodes are sites is only a guess about what is
cheap: a gradient is taken from a site only after measuring that each row has one owner.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

Node = Any  # torch generates one class per operation, with no common attributes to declare
Edge = tuple[Node, int]
SiteKey = tuple[str, frozenset[str], int]

# Nodes that can take data, such as indices or a mask, although the graph shows no edge for it.
_HIDDEN_INPUTS = (
    "Embedding",
    "Index",
    "Gather",
    "Take",
    "Masked",
    "Where",
    "Scatter",
    "CppFunction",
)
_VIEWS = (
    *("Accumulate", "Alias", "Expand", "Permute", "Reshape", "Select", "Slice", "Split"),
    *("Squeeze", "TBackward", "Transpose", "Unbind", "Unsafe", "Unsqueeze", "View"),
)


def kind(node: Node) -> str:
    """The node's operation, such as `AddmmBackward0`."""
    return type(node).__name__


def is_opaque(node: Node) -> bool:
    """Whether the node's backward is the user's own code, of which nothing can be assumed."""
    return isinstance(node, BackwardCFunction) or kind(node) == "CppFunction"


def shape_of(edge: Edge) -> tuple[int, ...]:
    """The shape of the tensor whose gradient flows along `edge`."""
    node, output = edge
    return tuple(node._input_metadata[output].shape)


def walk(root: Node) -> dict[Node, tuple[Edge, ...]]:
    """Every node under `root` with its inputs, each after all of its inputs."""
    found: dict[Node, tuple[Edge, ...]] = {}
    entered = set()
    stack: list[tuple[Node, tuple[Edge, ...] | None]] = [(root, None)]
    while stack:
        node, inputs = stack.pop()
        if inputs is not None:
            found[node] = inputs
        elif node is not None and node not in entered:
            entered.add(node)
            inputs = node.next_functions
            stack.append((node, inputs))
            stack.extend((child, None) for child, _ in inputs or ())
    return found


def recorded_bytes(root: Node, constant: Collection[Node]) -> int:
    """The size of the results under `root`, other than views and those of `constant` nodes."""
    return sum(
        math.prod(result.shape) * result.dtype.itemsize
        for node in walk(root)
        if node not in constant and not kind(node).startswith(_VIEWS)
        for result in node._input_metadata
        if not result.is_nested_tensor
    )


class Use(NamedTuple):
    """A weight among a site's inputs: its place, its edge and the parameters behind it."""

    slot: int
    edge: Edge
    sources: frozenset[str]


@dataclass(frozen=True, eq=False)
class Site:
    """A node at which weights meet data.

    Attributes:
        key: Names the same site in the graphs of other batches.
        outputs: The edges along which its output gradients arrive.
        first: Whether no other site comes before it, so that it may be a weight after all.
    """

    node: Node
    key: SiteKey
    uses: tuple[Use, ...]
    outputs: tuple[Edge, ...]
    first: bool

    @property
    def sources(self) -> frozenset[str]:
        return self.key[1]


class Graph:
    """The graph under one batch's losses."""

    def __init__(self, losses: Tensor, parameters: Mapping[str, Tensor]) -> None:
        self.root, self.count = losses.grad_fn, len(losses)
        self.nodes = walk(self.root)
        self.opaque = {kind(node) for node in self.nodes if is_opaque(node)}
        names = {id(parameter): name for name, parameter in parameters.items()}
        self.leaves = {
            node: names[id(node.variable)]
            for node in self.nodes
            if kind(node) == "AccumulateGrad" and id(node.variable) in names
        }
        self.sources: dict[Node, frozenset[str]] = {}
        self._outputs: dict[Node, set[int]] = {self.root: {losses.output_nr}}
        for inputs in self.nodes.values():
            for child, output in inputs:
                self._outputs.setdefault(child, set()).add(output)

    def cut(self, constant: Collection[Node], shared: Collection[SiteKey]) -> list[Site]:
        """The sites, given nodes seen to take no data and sites measured to belong to no sample.

        Afterwards `sources` holds the parameters behind each node that is a weight.
        """
        dataless = set(constant)
        for node in reversed(self.nodes):
            if node in dataless:
                dataless.update(child for child, _ in self.nodes[node])
        self.sources = sources = {node: frozenset([name]) for node, name in self.leaves.items()}
        sites: list[Site] = []
        seen: Counter[tuple[str, frozenset[str]]] = Counter()
        for node, inputs in self.nodes.items():
            uses = [
                Use(slot, edge, sources[edge[0]])
                for slot, edge in enumerate(inputs)
                if edge[0] in sources
            ]
            if not uses:
                continue
            label = kind(node), frozenset().union(*(use.sources for use in uses))
            key = (*label, seen[label])
            seen[label] += 1
            first = len(uses) == sum(child is not None for child, _ in inputs)
            may_take_data = node not in dataless and (
                len(uses) < len(inputs) or label[0].startswith(_HIDDEN_INPUTS)
            )
            if first and (key in shared or not (may_take_data or self._copies_per_sample(node))):
                sources[node] = label[1]
            else:
                outputs = tuple((node, output) for output in sorted(self._outputs[node]))
                sites.append(Site(node, key, tuple(uses), outputs, first))
        return sites

    def _copies_per_sample(self, node: Node) -> bool:
        """Whether the node seems to give each sample a copy of a weight, as for a class token."""
        if kind(node) not in ("ExpandBackward0", "RepeatBackward0"):
            return False
        after = shape_of((node, 0))
        before = (1,) * len(after) + shape_of(self.nodes[node][0])
        return any(
            old and new % (old * self.count) == 0 for new, old in zip(after[::-1], before[::-1])
        )
