"""Carrying per-sample gradients from a derived weight back to the parameters behind it.

Through views and lookups a form keeps its cheap structure. Through anything else (weight norm, a
parametrization, a merged adapter) full gradients go through autograd, a few samples at a time.
"""

import math
from collections.abc import Iterator, Mapping

from torch import Tensor

from gradcli.engine.backward import batched, pulled_back
from gradcli.engine.chunks import Picks, step_for
from gradcli.engine.forms import Dense, Form, Outer, lazily_dense
from gradcli.engine.graph import Edge, Graph, Node, kind, shape_of
from gradcli.engine.pieces import Piece, assembled, combined
from gradcli.engine.rules.lookups import LOOKUPS, looked_up
from gradcli.engine.rules.registry import saved
from gradcli.precision import widened

# With as many elements after as before, these keep the elements in their row-major order.
_RESHAPES = (
    *("Alias", "Clone", "Expand", "Repeat", "ReshapeAlias", "Squeeze", "ToCopy"),
    *("UnsafeView", "Unsqueeze", "View"),
)
_PERMUTATIONS = ("Permute", "T", "Transpose")
_SLICES = ("Select", "Slice", "Split", "SplitWithSizes", "Unbind")


def pulled(
    graph: Graph, edge: Edge, pieces: list[Piece], parameters: Mapping[str, Tensor]
) -> Iterator[tuple[str, Piece]]:
    """The pieces that `parameters` receive from `pieces` of the weight at `edge`."""
    node = edge[0]
    names = [name for name in parameters if name in graph.sources[node]]
    if not names:
        return
    if node in graph.leaves:
        yield from ((names[0], piece) for piece in pieces)
        return
    device = parameters[names[0]].device
    moved, stuck = [], []
    for piece in combined(pieces, device):
        result = _through(edge, graph.nodes[node][0], piece)
        if result is None:
            stuck.append(piece)
        else:
            moved.append(result)
    if moved:
        yield from pulled(graph, graph.nodes[node][0], moved, parameters)
    if stuck:
        for name in names:
            yield name, Piece(_by_autograd(edge, stuck, parameters[name]))


def _through(edge: Edge, source: Edge, piece: Piece) -> Piece | None:
    """The piece as seen from the node's first input, if it keeps its form."""
    node, form = edge[0], piece.form
    operation = kind(node).partition("Backward")[0]
    if source[0] is None or source[0]._input_metadata[source[1]].dtype.is_complex:
        return None
    before, after = shape_of(source), shape_of(edge)
    if operation in _RESHAPES:
        return piece if math.prod(before) == math.prod(after) else None
    if operation in _PERMUTATIONS:
        return _permuted(piece, after, _order(node, len(after)))
    if operation in _SLICES:
        offset = _offset(edge, before)
        return None if offset is None else Piece(form, piece.start + offset)
    if kind(node) in LOOKUPS and isinstance(form, Dense) and form.numel == math.prod(after):
        rows = looked_up(node, before, form.values, lambda i: i.expand(form.count, *i.shape))
        return None if rows is None else Piece(rows)
    return None


def _order(node: Node, ndim: int) -> list[int]:
    """Which of the input's axes each of the output's is."""
    if kind(node) == "PermuteBackward0":
        return [axis % ndim for axis in saved(node, "dims")]
    order = list(range(ndim))
    if ndim > 1:
        swapped = kind(node) == "TransposeBackward0"
        i, j = (saved(node, "dim0"), saved(node, "dim1")) if swapped else (0, 1)
        order[i], order[j] = order[j], order[i]
    return order


def _permuted(piece: Piece, shape: tuple[int, ...], order: list[int]) -> Piece | None:
    """The piece before a permutation that keeps it as it is, or transposes it."""
    sizes = [size for size in shape if size > 1]
    order = [axis for axis, size in zip(order, shape) if size > 1]
    if order == sorted(order):
        return piece
    form = piece.form
    if not isinstance(form, Outer) or piece.start % form.numel:
        return None
    trailing = [math.prod(sizes[axis:]) for axis in range(len(sizes))]
    if form.numel not in trailing or form.shape[1] not in trailing:
        return None
    rows, columns = trailing.index(form.numel), trailing.index(form.shape[1])
    if order[:rows] + order[columns:] + order[rows:columns] != sorted(order):
        return None
    return Piece(Outer(form.right, form.left), piece.start)


def _offset(edge: Edge, shape: tuple[int, ...]) -> int | None:
    """Where a slice begins in a tensor of `shape`, if its elements are consecutive there."""
    node, output = edge
    axis = saved(node, "dim") % len(shape)
    if math.prod(shape_of(edge)) == math.prod(shape):
        return 0
    if math.prod(shape[:axis]) > 1:
        return None
    if kind(node) == "SelectBackward0":
        start = saved(node, "index") % shape[axis]
    elif kind(node) == "SliceBackward0":
        if saved(node, "step") != 1:
            return None
        start = slice(saved(node, "start"), None).indices(shape[axis])[0]
    else:
        return sum(math.prod(shape_of((node, earlier))) for earlier in range(output))
    return start * math.prod(shape[axis + 1 :])


def _by_autograd(edge: Edge, pieces: list[Piece], parameter: Tensor) -> Form:
    shape, dtype = shape_of(edge), edge[0]._input_metadata[edge[1]].dtype

    def one(grad: Tensor) -> Tensor:
        (result,) = pulled_back([edge], [grad], [parameter])
        if result is None:
            return parameter.new_zeros(parameter.shape)
        return result.to_dense() if result.is_sparse else result

    def make(samples: Picks) -> Tensor:
        grads = assembled(pieces, samples, 0, math.prod(shape)).view(len(samples), *shape).to(dtype)
        return widened(batched(one, grads))

    step = step_for(max(math.prod(shape), parameter.numel()), parameter.device)
    return lazily_dense(pieces[0].form.count, parameter.numel(), step, make)
