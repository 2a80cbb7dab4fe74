"""The loss's Hessian at the model's outputs, as signed outer products: Σ ± s sᵀ.

Carried back through the model, each seed s gives a gradient whose squares add to the Gauss-Newton
diagonal. The outputs are taken in `groups` equal runs of rows, normally one per sample. The Hessian
has no entries between groups, so one seed serves all of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Generator, Tensor

from gradcli.curvature.structure import Nodes, frontier, is_linear, operation
from gradcli.engine.backward import pulled_back
from gradcli.engine.graph import Edge, Node
from gradcli.engine.rules.registry import saved
from gradcli.precision import tolerance, widened

Seeds = Iterator[tuple[int, list[Tensor]]]
"""Signs, each with a gradient for every one of a factor's `edges`."""


def signs_like(like: Tensor, generator: Generator) -> Tensor:
    """Independent ±1."""
    return like.new_empty(like.shape).bernoulli_(0.5, generator=generator).mul_(2).sub_(1)


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


class Factor(ABC):
    """Attributes:
    edges: Where the graph is split into model and loss.
    anchors: Tensors with the layout of those edges, from which to measure who owns each row.
    """

    edges: list[Edge]
    anchors: list[Tensor]

    def separates(self, groups: int) -> bool:
        """Whether the outputs fall into so many groups."""
        return all(anchor.ndim and len(anchor) % groups == 0 for anchor in self.anchors)

    @abstractmethod
    def rank(self, groups: int) -> int:
        """About how many seeds `columns` gives."""

    @abstractmethod
    def columns(self, groups: int) -> Seeds:
        """Seeds whose outer products sum to the Hessian."""

    @abstractmethod
    def sample(self, groups: int, generator: Generator) -> Seeds:
        """One or two random seeds whose outer products have the Hessian as their mean."""


class Softmax(Factor):
    """A loss that is linear in log-probabilities: each row's Hessian is c (diag p − ppᵀ)."""

    def __init__(self, node: Node, source: Edge, weight: Tensor) -> None:
        self.edges, self.anchors = [source], [node._saved_result]
        self._axis = saved(node, "dim") % self.anchors[0].ndim
        self._p = widened(self.anchors[0].detach()).movedim(self._axis, -1).exp()
        self._root = widened(weight).movedim(self._axis, -1).sqrt()

    def separates(self, groups: int) -> bool:
        return self._axis > 0 and super().separates(groups)

    def _seed(self, rows: Tensor) -> list[Tensor]:
        return [rows.reshape(self._p.shape).movedim(-1, self._axis).to(self.anchors[0].dtype)]

    def _rows(self, groups: int) -> list[int]:
        """The rows that count in some group; padding does not."""
        return self._root.reshape(groups, -1).any(0).nonzero()[:, 0].tolist()

    def rank(self, groups: int) -> int:
        return len(self._rows(groups)) * (self._p.shape[-1] - 1)

    def columns(self, groups: int) -> Seeds:
        # With tails tₖ = Σ_{j≥k} pⱼ, the Cholesky factor has the C − 1 columns
        # √(pₖ tₖ₊₁ / tₖ) (eₖ − p_{>k} / tₖ₊₁).
        classes = self._p.shape[-1]
        all_p, roots = self._p.reshape(groups, -1, classes), self._root.reshape(groups, -1, 1)
        for row in self._rows(groups):
            p = all_p[:, row]
            tails = p.flip(1).cumsum(1).flip(1).clamp(min=torch.finfo(p.dtype).tiny)
            sizes = roots[:, row] * (p[:, :-1] / tails[:, :-1] * tails[:, 1:]).sqrt()
            for k in range(classes - 1):
                seed = torch.zeros_like(all_p)
                seed[:, row, k] = sizes[:, k]
                seed[:, row, k + 1 :] = p[:, k + 1 :] / tails[:, k + 1, None] * -sizes[:, k, None]
                yield 1, self._seed(seed)

    def sample(self, groups: int, generator: Generator) -> Seeds:
        noise = signs_like(self._p, generator).mul_(self._p.sqrt())
        noise.addcmul_(self._p, noise.sum(-1, keepdim=True), value=-1)
        yield 1, self._seed(noise.mul_(self._root))


class General(Factor):
    """Any loss, through its own second derivative.

    For any u and v = Hu, aaᵀ − bbᵀ is the symmetric part of uvᵀ, where a and b are half the sum and
    the difference of u and v. Scaled to one length they cancel least, and b is zero for an
    elementwise convex loss.
    """

    def __init__(self, loss: Tensor, outputs: Sequence[Tensor]) -> None:
        self.edges, self.anchors = [edge_of(output) for output in outputs], list(outputs)
        grads = pulled_back([loss], None, outputs, differentiable=True)
        self._grads = [grad for grad in grads if grad is not None]
        self._size = sum(output.numel() for output in outputs)

    def _split(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([output.numel() // len(flat) for output in self.anchors], 1)
        return [part.reshape(like.shape).to(like.dtype) for part, like in zip(parts, self.anchors)]

    def product(self, tangents: Sequence[Tensor]) -> list[Tensor]:
        """The Hessian times a tangent at each output."""
        results = pulled_back(self._grads, tangents, self.anchors)
        return [torch.zeros_like(t) if r is None else r for r, t in zip(results, tangents)]

    def _times(self, flat: Tensor) -> Tensor:
        products = self.product(self._split(flat))
        return torch.cat([widened(part).reshape(len(flat), -1) for part in products], 1)

    def _zeros(self, groups: int) -> Tensor:
        return widened(self.anchors[0].new_zeros(groups, self._size // groups))

    def separates(self, groups: int) -> bool:
        if not super().separates(groups):
            return False
        generator = Generator(self.anchors[0].device).manual_seed(0)
        u = signs_like(self._zeros(groups), generator)
        weights = 1 + torch.rand(groups, 1, generator=generator, device=u.device, dtype=u.dtype)
        scaled, mixed = weights * self._times(u), self._times(weights * u)
        return bool((scaled - mixed).norm() <= tolerance(self.anchors[0].dtype) * scaled.norm())

    def rank(self, groups: int) -> int:
        return self._size // groups

    def _seeds(self, u: Tensor, v: Tensor) -> Seeds:
        stretch = (v.double().norm(dim=1, keepdim=True) / u.norm(dim=1, keepdim=True)).sqrt()
        u, v = u * stretch.to(u.dtype), v / stretch.where(stretch > 0, 1).to(u.dtype)
        negligible = 4 * torch.finfo(u.dtype).eps * u.abs()
        for sign in (1, -1):
            half = (u + sign * v) / 2
            if not (half.abs() <= negligible).all():
                yield sign, self._split(half)

    def columns(self, groups: int) -> Seeds:
        for k in range(self.rank(groups)):
            unit = self._zeros(groups)
            unit[:, k] = 1
            yield from self._seeds(unit, self._times(unit))

    def sample(self, groups: int, generator: Generator) -> Seeds:
        u = signs_like(self._zeros(groups), generator)
        yield from self._seeds(u, self._times(u))


def factor_of(nodes: Nodes, losses: Tensor, outputs: Sequence[Tensor], anywhere: bool) -> Factor:
    """The factor of `losses.sum()` at `outputs`.

    With `anywhere`, a log-softmax at the end of the model may be counted as part of the loss.
    """
    tops = {edge_of(output) for output in outputs}

    def descend(start: Sequence[Edge], stop: set[Edge]) -> set[Edge]:
        return frontier(nodes, start, lambda e: e not in stop and is_linear(e[0], nodes[e[0]]))

    ends = descend([edge_of(losses)], set() if anywhere else tops)
    if len(ends) == 1 and operation(node := next(iter(ends))[0]) == "LogSoftmax":
        source = nodes[node][0]
        if anywhere or (ends.isdisjoint(tops) and descend([source], tops) <= tops):
            (grad,) = pulled_back([losses.sum()], None, list(ends))
            assert grad is not None
            weight = 0 - grad.sum(saved(node, "dim"), keepdim=True)
            if (weight >= 0).all():
                return Softmax(node, source, weight)
    return General(losses.sum(), outputs)
