"""What the graph itself says about curvature: where it is linear, and what a pass costs.

An operation that is not listed counts as curved, which is never wrong.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from gradcli.engine.graph import Edge, Node, is_opaque, kind, shape_of
from gradcli.engine.rules.registry import saved
from gradcli.layers.adjoint import is_adjoint

Nodes = Mapping[Node, tuple[Edge, ...]]
"""Each node's inputs, with every node after its inputs."""

_RECTIFIERS = {"Abs", "Clamp", "ClampMax", "ClampMin", "Hardtanh", "LeakyRelu", "Relu", "Threshold"}
# Piecewise linear in all their inputs together.
_LINEAR = _RECTIFIERS | {
    *("Add", "Alias", "Clone", "Neg", "Rsub", "Sub", "ToCopy", "NativeDropout", "Sum", "Mean"),
    *("View", "UnsafeView", "ReshapeAlias", "AsStrided", "T", "Transpose", "Permute", "Expand"),
    *("Repeat", "Squeeze", "Unsqueeze", "Select", "Slice", "Split", "SplitWithSizes", "Unbind"),
    *("Cat", "Stack", "Flip", "Roll", "Tril", "Triu", "Im2Col", "Col2Im", "PixelShuffle"),
    *("Embedding", "Index", "IndexSelect", "IndexAdd", "Gather", "MaskedFill", "Where"),
    *("Max", "Min", "Amax", "Amin", "Maximum", "Minimum", "NllLoss", "NllLoss2D", "ConstantPadNd"),
    *("UpsampleBilinear2D", "UpsampleNearest1D", "UpsampleNearest2D", "UpsampleNearest3D"),
    *(f"{pool}Pool{dims}D" for pool in ("Avg", "AdaptiveAvg", "AdaptiveMax") for dims in (2, 3)),
    *(f"MaxPool{dims}DWithIndices" for dims in (2, 3)),
    *(f"{pad}Pad{dims}D" for pad in ("Reflection", "Replication") for dims in (1, 2, 3)),
}
# Piecewise linear in either of these two inputs while the other is fixed.
_FACTORS = {
    **dict.fromkeys(("Mul", "Mm", "Bmm", "Mv", "Dot", "Convolution", "PreluKernel"), (0, 1)),
    **dict.fromkeys(("Addmm", "Baddbmm", "Addmv"), (1, 2)),
}
_BATCH_NORMS = ("NativeBatchNorm", "CudnnBatchNorm")
_POINTWISE = _RECTIFIERS | {
    *("Add", "Alias", "Clone", "Div", "Mul", "Neg", "Pow", "Rsub", "Sub", "NativeDropout"),
    *("Celu", "Cos", "Elu", "Erf", "Exp", "Gelu", "Hardswish", "Log", "LogSigmoid", "Mish"),
    *("PreluKernel", "Sigmoid", "Silu", "Sin", "Softplus", "Sqrt", "Tanh"),
}

# In multiplications: what it costs to touch an element, and to run a node from Python.
_ELEMENT, NODE_COST = 16, 400_000
# A pass through an equilibrium layer is a solve, of about this many passes through its cell.
_SOLVER_STEPS = 50


def operation(node: Node) -> str:
    """Such as `Addmm`. A user's function has no name here, whatever it is called."""
    return "" if is_opaque(node) else kind(node).partition("Backward")[0]


def _is_frozen_batch_norm(node: Node) -> bool:
    return operation(node) in _BATCH_NORMS and not saved(node, "training")


def is_pointwise(node: Node) -> bool:
    """Whether each output element depends only on the matching element of each input."""
    return operation(node) in _POINTWISE or _is_frozen_batch_norm(node)


def _bends(node: Node, reach: Sequence[int]) -> int:
    """Of the sources that reach the node's inputs, as bits, those in which it is not linear."""
    name = operation(node)
    if name in _LINEAR:
        return 0
    if name == "Div":
        return reach[1] if len(reach) > 1 else 0
    if name in _FACTORS or _is_frozen_batch_norm(node):
        first, second = _FACTORS.get(name, (0, 1))
        return reach[first] & reach[second] if second < len(reach) else 0
    return _union(reach)


def _union(bits: Iterable[int]) -> int:
    total = 0
    for each in bits:
        total |= each
    return total


def is_linear(node: Node, inputs: Sequence[Edge]) -> bool:
    """Whether the node is piecewise linear in all of its differentiable inputs at once."""
    return bool(inputs) and not _bends(node, [child is not None for child, _ in inputs])


def curved(nodes: Nodes, sources: Sequence[Node]) -> list[bool]:
    """For each source, whether any of `nodes` fails to be piecewise linear in its output."""
    reach = {source: 1 << number for number, source in enumerate(sources)}
    bent = 0
    for node, inputs in nodes.items():
        bits = [reach.get(child, 0) for child, _ in inputs]
        if any(bits):
            bent |= _bends(node, bits)
            reach[node] = reach.get(node, 0) | _union(bits)
    return [bool(bent >> number & 1) for number in range(len(sources))]


def frontier(nodes: Nodes, start: Iterable[Edge], passes: Callable[[Edge], bool]) -> set[Edge]:
    """The edges at which a descent from `start` stops, going through those that it `passes`."""
    seen, stack, stops = set(), list(start), set()
    while stack:
        edge = stack.pop()
        if edge[0] is not None and edge not in seen:
            seen.add(edge)
            if nodes[edge[0]] and passes(edge):
                stack.extend(nodes[edge[0]])
            else:
                stops.add(edge)
    return stops


def under(nodes: Nodes, tops: Collection[Edge]) -> Nodes:
    """The part of the graph from which `tops` are computed."""
    kept = {node for node, _ in tops}
    for node in reversed(list(nodes)):
        if node in kept:
            kept.update(child for child, _ in nodes[node])
    return {node: inputs for node, inputs in nodes.items() if node in kept}


def consumers(nodes: Nodes) -> dict[Node, list[tuple[Node, int]]]:
    """The nodes that take each node's outputs, and in which slot."""
    found = defaultdict(list)
    for node, inputs in nodes.items():
        for slot, (child, _) in enumerate(inputs):
            found[child].append((node, slot))
    return found


def work(nodes: Nodes) -> float:
    """Roughly the multiplications in one forward pass. It is a count, so that runs repeat."""
    total = 0.0
    for node, inputs in nodes.items():
        name = operation(node)
        if not inputs or name in ("View", "UnsafeView", "T", "Transpose", "Permute", "Expand"):
            continue
        shape, each = shape_of((node, 0)), _ELEMENT
        if name == "Convolution":
            each += math.prod(saved(node, "weight").shape[1:])
        elif name in ("Mm", "Bmm", "Addmm", "Baddbmm"):
            known = [(edge, axis) for edge, axis in zip(inputs[-2:], (-1, -2)) if edge[0]]
            each += shape_of(known[0][0])[known[0][1]] if known else 0
        total += math.prod(shape) * each
    return total * (_SOLVER_STEPS if any(map(is_adjoint, nodes)) else 1)
