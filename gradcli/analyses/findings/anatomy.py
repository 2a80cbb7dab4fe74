"""A model's layers in the order in which data meets them, read from the graph of one batch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.conv import _ConvNd

from gradcli.analyses.grouping import ROOT, group_of
from gradcli.curvature.structure import Nodes, consumers, operation
from gradcli.engine.graph import Graph, Node, is_opaque
from gradcli.engine.rules.registry import saved
from gradcli.engine.session import Run, Session

_PRODUCTS = {"Addmm", "Addmv", "Baddbmm", "Bmm", "Convolution", "Mm", "Mv", "Trilinear"}

_Uses = Mapping[Node, list[tuple[Node, int]]]


@dataclass(frozen=True)
class Layer:
    """A module's parameters; or one matrix alone, where a module holds several.

    Attributes:
        axes: The axis along which each parameter lists the layer's output units. Empty for a
            lookup table, whose unused rows mean nothing, and wherever the axis is unknown.
        matrix: Whether it has more than biases and scales.
        depths: For each use in the batch, the most products between it and the loss.
    """

    name: str
    parameters: list[str]
    axes: dict[str, int]
    matrix: bool
    depths: list[int]

    @property
    def depth(self) -> int:
        return max(self.depths, default=-1)


def layers_of(session: Session, run: Run) -> list[Layer]:
    """The layers under study, from the input to the loss. Those that `run` left out come last."""
    graph = Graph(run.losses, session.parameters)
    uses, depths = consumers(graph.nodes), _depths(graph.nodes)
    leaves = {name: node for node, name in graph.leaves.items()}
    layers = []
    for name, module, names in _groups(session):
        matrices = [each for each in names if len(session.shapes[each]) > 1]
        axis: int | None = None
        if not matrices:
            scaled = any(each.endswith(".weight") for each in names)
            axis = 0 if scaled and "Norm" in type(module).__name__ else None
        elif isinstance(module, nn.Linear | _ConvNd):
            axis = int(getattr(module, "transposed", False))
        elif matrices[0] in leaves:
            axis = _unit_axis(leaves[matrices[0]], uses)
        used = [node for each in names if each in leaves for node, _ in uses[leaves[each]]]
        axes = {} if axis is None else _axes(session, names, axis)
        layers.append(Layer(name, names, axes, bool(matrices), [depths[node] for node in used]))
    return sorted(layers, key=lambda layer: -layer.depth)


def _groups(session: Session) -> Iterator[tuple[str, nn.Module | None, list[str]]]:
    modules = {name or ROOT: module for name, module in session.model.named_modules()}
    owned = defaultdict(list)
    for name in session.parameters:
        owned[group_of(name.replace("parametrizations.weight.", ""), "layer")].append(name)
    for owner, names in owned.items():
        module = modules.get(owner)
        bare = [
            name
            for name in names
            if len(session.shapes[name]) > 1 and not _is_the_weight(name.rpartition(".")[2])
        ]
        yield from ((name, None, [name]) for name in bare)
        if rest := [name for name in names if name not in bare]:
            yield owner, module, rest


def _is_the_weight(name: str) -> bool:
    """Whether a parameter of this name is its module's weight, or what that is computed from."""
    return name in ("weight", "weight_g", "weight_v", "weight_orig") or name.startswith("original")


def _axes(session: Session, names: list[str], axis: int) -> dict[str, int]:
    shapes = {name: session.shapes[name] for name in names if session.shapes[name]}
    axes = {name: axis if len(shape) > 1 else 0 for name, shape in shapes.items()}
    main = max(shapes, key=lambda name: (len(shapes[name]), shapes[name]), default="")
    return {name: at for name, at in axes.items() if shapes[name][at] == shapes[main][axes[main]]}


def _unit_axis(weight: Node, uses: _Uses) -> int | None:
    """The axis of a weight that runs over output units, if all its uses agree on one."""
    axes: set[int | None] = set()
    for node, slot in uses[weight]:
        if operation(node) == "T":
            axis = _unit_axis(node, uses)
            axes.add(None if axis is None else 1 - axis)
        elif (operation(node), slot) == ("Convolution", 1):
            axes.add(int(saved(node, "transposed")))
        else:
            axes.add(1 if (operation(node), slot) in (("Mm", 1), ("Addmm", 2)) else None)
    return axes.pop() if len(axes) == 1 else None


def _depths(nodes: Nodes) -> dict[Node, int]:
    """The most products on a path from each node, itself included, to the loss."""
    depths: dict[Node, int] = defaultdict(int)
    for node in reversed(list(nodes)):
        depths[node] += is_opaque(node) or operation(node) in _PRODUCTS
        for child, _ in nodes[node]:
            depths[child] = max(depths[child], depths[node])
    return depths
