"""Layers that see one row per sample, whose diagonal follows from that at their own output.

Each weight then moves one element of the layer's output z for each sample, so its diagonal is
Σᵢ diag(∇²ℓᵢ at z) ⊗ aᵢ², and a product at z serves all samples at once.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from gradcli.curvature.products import hessian_product
from gradcli.curvature.structure import Nodes, consumers, curved, is_pointwise, operation
from gradcli.engine.backward import pulled_back
from gradcli.engine.cut import Cut
from gradcli.engine.forms import Dense, Outer
from gradcli.engine.graph import Edge, Node, shape_of
from gradcli.engine.ownership import Regular
from gradcli.engine.rules.registry import saved
from gradcli.precision import widened


class SingleRows:
    """Attributes:
    edges: For each parameter of such a layer, the layer's output.
    """

    def __init__(self, cut: Cut, nodes: Nodes, sizes: Mapping[str, int]) -> None:
        self._cut, self._nodes, self._takers = cut, nodes, consumers(nodes)
        count = cut.graph.count
        candidates = {
            site.node: torch.ones_like(outputs[0][0])
            for site, outputs in cut.sites.items()
            if operation(site.node) in ("Mm", "Addmm", "Add")
            and outputs[0][0].shape[:1] == (count,)
            and outputs[0][1] in (Regular(count, 0), Regular(1))
        }
        found = {
            name: (site, 0)
            for leaf, name in cut.graph.leaves.items()
            if name in cut.parameters and (site := self._only_site(leaf)) in candidates
        }
        ones = cut.under({edge: candidates[edge[0]] for edge in found.values()}, found)
        self._ones: dict[str, Outer | Dense] = {}
        for name, pieces in ones.items():
            form, width = pieces[0].form, candidates[found[name][0]].numel() // count
            single = isinstance(form, Outer) and form.left.shape[1] == 1
            if form.numel == sizes[name] and (
                single or (isinstance(form, Dense) and form.numel == width)
            ):
                assert isinstance(form, Outer | Dense)
                self._ones[name] = form
        self.edges: dict[str, Edge] = {name: found[name] for name in self._ones}

    def _only_site(self, node: Node) -> Node | None:
        """The site that takes a parameter, if it is used nowhere else."""
        while node in self._cut.graph.sources:
            if len(self._takers[node]) != 1:
                return None
            node = self._takers[node][0][0]
        return node

    def diagonals(
        self, at_outputs: Mapping[Edge, Tensor], names: Collection[str]
    ) -> dict[str, Tensor]:
        """The parameters' flat diagonals, from each sample's diagonal at their layers' outputs."""
        result = {}
        for name, pieces in self._cut.under(at_outputs, names).items():
            ones, form = self._ones[name], pieces[0].form
            if isinstance(ones, Outer) and isinstance(form, Outer):
                total = (form.left * ones.left)[:, 0].T @ (form.right * ones.right)[:, 0]
            else:
                total = (form.dense() * ones.dense()).sum(0)
            result[name] = total.flatten()
        return result

    def chain(self, edge: Edge) -> list[tuple[Node, Edge]] | None:
        """The nodes after `edge` up to the last curved one, each with its input.

        None unless they form one line of pointwise nodes and at most one matrix product.
        """
        steps: list[tuple[Node, Edge]] = []
        while curved(self._nodes, [edge[0]])[0]:
            if len(self._takers[edge[0]]) != 1:
                return None
            node, slot = self._takers[edge[0]][0]
            if is_pointwise(node):
                fits = shape_of((node, 0)) == shape_of(edge)
            else:
                on_the_left = (operation(node), slot) in (("Mm", 0), ("Addmm", 1))
                fits = on_the_left and all(is_pointwise(earlier) for earlier, _ in steps)
            if not fits:
                return None
            steps.append((node, edge))
            edge = node, 0
        return steps


def along_chain(
    steps: Sequence[tuple[Node, Edge]], grads: Sequence[Tensor | None]
) -> Tensor | None:
    """The diagonal of H − GGN at the start of a chain, given the gradient at each node's output.

    Going backwards, a pointwise φ takes D to φ′²D + φ″g. A product with W takes it to (W∘W)D, which
    drops the entries off the diagonal; only a second product could bring those back onto it.
    """
    diagonal = None
    for (node, source), grad in zip(reversed(steps), reversed(grads)):
        assert grad is not None
        ones = torch.ones_like(grad)
        if not is_pointwise(node):
            scale = saved(node, "alpha") if operation(node) == "Addmm" else 1
            matrix = widened(saved(node, "mat2")) * scale
            diagonal = None if diagonal is None else diagonal @ matrix.square_().T
            continue
        if diagonal is not None:
            (slope,) = pulled_back([(node, 0)], [ones], [source])
            assert slope is not None
            diagonal = diagonal * widened(slope).square()
        first = pulled_back([(node, 0)], [grad], [source], differentiable=True)
        (own,) = hessian_product(first, [ones], [source])
        if own is not None:
            diagonal = widened(own) if diagonal is None else diagonal + own
    return diagonal
