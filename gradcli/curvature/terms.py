"""The parts that one batch's diagonal is the sum of. Each can be had exactly, or by probes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from gradcli.curvature.factors import Factor, Seeds, signs_like
from gradcli.curvature.products import Operator, hessian_product
from gradcli.curvature.single_rows import SingleRows, along_chain
from gradcli.engine.backward import batched, pulled_back, unit_columns
from gradcli.engine.cut import Cut
from gradcli.engine.forms import Form
from gradcli.engine.graph import Edge, shape_of
from gradcli.engine.loop import plain_gradients
from gradcli.engine.pieces import Piece
from gradcli.engine.powers import LIFT, add_powers, in_range
from gradcli.precision import widened

Diagonals = dict[str, Tensor]
"""Flat, by parameter. One that is absent is zero."""
Tick = Callable[[float], None]
"""Reports work done, in multiplications."""


@dataclass
class Term(ABC):
    """A part of the diagonal of the parameters `names`, at `cost` multiplications a pass."""

    names: list[str]
    cost: float

    @abstractmethod
    def passes(self, names: Sequence[str]) -> int:
        """How many passes the exact diagonal of some of the parameters takes."""

    @abstractmethod
    def exact(self, names: Sequence[str], tick: Tick) -> Diagonals: ...

    @abstractmethod
    def probe(self, names: Sequence[str], generator: Generator) -> Diagonals:
        """An unbiased estimate, for the cost of one pass."""


def add_into(totals: Diagonals, parts: Mapping[str, Tensor], sign: int = 1) -> None:
    """Add `parts`, which must not be used afterwards, to `totals`."""
    for name, part in parts.items():
        if name in totals:
            totals[name].add_(part, alpha=sign)
        else:
            totals[name] = part if sign == 1 else -part


def add_squares(
    totals: Diagonals, pieces: Mapping[str, list[Piece]], sizes: Mapping[str, int], sign: int = 1
) -> None:
    """Add each parameter's Σᵢ gᵢ² to its flat float64 total."""
    placed = [(name, piece) for name, own in pieces.items() for piece in own]
    if not placed:
        return
    lifted = [_lifted_squares(piece.form) for _, piece in placed]
    sound = in_range(torch.stack([squares.max() for squares in lifted])).tolist()
    for (name, piece), squares, fine in zip(placed, lifted, sound):
        if not (fine or squares.dtype == torch.float64):
            squares = _lifted_squares(piece.form.double())
        if name not in totals:
            totals[name] = squares.new_zeros(sizes[name], dtype=torch.float64)
        totals[name][piece.start : piece.stop].add_(squares, alpha=sign / LIFT**2)


def _lifted_squares(form: Form) -> Tensor:
    total = None
    for part in form.parts():
        total = part.like.new_zeros(form.numel) if total is None else total
        add_powers(part, total.view(part.shape))
    assert total is not None
    return total


@dataclass
class GaussNewton(Term):
    """The Gauss-Newton diagonal: the summed squares of the gradients of the factor's seeds."""

    factor: Factor
    groups: int

    def passes(self, names: Sequence[str]) -> int:
        return self.factor.rank(self.groups)

    def exact(self, names: Sequence[str], tick: Tick) -> Diagonals:
        def ticking() -> Seeds:
            for seed in self.factor.columns(self.groups):
                yield seed
                tick(self.cost)

        return self._squared(names, ticking())

    def probe(self, names: Sequence[str], generator: Generator) -> Diagonals:
        return self._squared(names, self.factor.sample(self.groups, generator))

    @abstractmethod
    def _squared(self, names: Sequence[str], seeds: Seeds) -> Diagonals: ...


@dataclass
class ByRules(GaussNewton):
    """With a group per sample, told apart by the engine's rules."""

    cut: Cut
    rows: SingleRows
    sizes: Mapping[str, int]

    def _squared(self, names: Sequence[str], seeds: Seeds) -> Diagonals:
        single = [name for name in names if name in self.rows.edges]
        others = [name for name in names if name not in self.rows.edges]
        edges = self.cut.edges(names)
        totals: Diagonals = {}
        at_outputs: dict[Edge, Tensor] = {}
        for sign, seed in seeds:
            grads = dict(zip(edges, pulled_back(self.factor.edges, seed, edges)))
            for edge in {self.rows.edges[name] for name in single}:
                if (grad := grads[edge]) is not None:
                    grad = widened(grad)
                    at_outputs.setdefault(edge, torch.zeros_like(grad)).addcmul_(
                        grad, grad, value=sign
                    )
            add_squares(totals, self.cut.under(grads, others), self.sizes, sign)
        reached = [name for name in single if self.rows.edges[name] in at_outputs]
        return totals | self.rows.diagonals(at_outputs, reached)


@dataclass
class ByAutograd(GaussNewton):
    """With the whole batch as one group, which asks nothing of the model but a backward pass."""

    parameters: Mapping[str, Tensor]

    def _squared(self, names: Sequence[str], seeds: Seeds) -> Diagonals:
        chosen, totals = {name: self.parameters[name] for name in names}, Diagonals()
        for sign, seed in seeds:
            # A softmax's seeds sum to zero, so they pass through its log unchanged.
            weighted = sum((anchor * s).sum() for anchor, s in zip(self.factor.anchors, seed))
            assert isinstance(weighted, Tensor)
            grads = plain_gradients(weighted, chosen, retain=True)
            add_into(totals, {name: grad.double().square() for name, grad in grads.items()}, sign)
        return totals


def _diagonal(operator: Operator, like: Tensor, step: int, tick: Callable[[int], None]) -> Tensor:
    """The diagonal of an operator on each row of the matrix `like`, `step` products at a time."""
    diagonal = torch.empty_like(like)
    for block, units in unit_columns(like, step):
        diagonal[:, block] = batched(operator, units)[..., block].diagonal(dim1=0, dim2=2)
        tick(len(units))
    return diagonal


@dataclass
class AtWeights(Term):
    """The diagonal of an operator on one layer's weights: a product per weight, or Hutchinson's."""

    operator: Callable[[Sequence[str]], Operator]
    sizes: Mapping[str, int]
    zero: Tensor
    step: int

    def passes(self, names: Sequence[str]) -> int:
        return sum(self.sizes[name] for name in names)

    def exact(self, names: Sequence[str], tick: Tick) -> Diagonals:
        return {name: self._exact(name, tick) for name in names}

    def _exact(self, name: str, tick: Tick) -> Tensor:
        operator, like = self.operator([name]), self.zero.new_empty(1, self.sizes[name])
        return _diagonal(
            lambda row: operator(row[0])[None], like, self.step, lambda n: tick(n * self.cost)
        )[0]

    def probe(self, names: Sequence[str], generator: Generator) -> Diagonals:
        signs = signs_like(self.zero.expand(self.passes(names)), generator)
        parts = (self.operator(names)(signs) * signs).split([self.sizes[name] for name in names])
        return dict(zip(names, parts))


@dataclass
class AtOutputs(Term):
    """H − GGN of a layer with one row per sample: a product per output, or a closed form."""

    rows: SingleRows
    gradient: Callable[[Sequence[Edge], bool], Sequence[Tensor | None]]
    step: int

    def __post_init__(self) -> None:
        self._edge = self.rows.edges[self.names[0]]
        self._chain = self.rows.chain(self._edge)
        self._first: Tensor | None = None

    def passes(self, names: Sequence[str]) -> int:
        return 1 if self._chain is not None else math.prod(shape_of(self._edge)[1:])

    def _operator(self) -> tuple[Operator, Tensor]:
        if self._first is None:
            (self._first,) = self.gradient([self._edge], True)
        first = self._first
        assert first is not None

        def product(rows: Tensor) -> Tensor:
            (result,) = hessian_product(
                [first], [rows.view(first.shape).to(first.dtype)], [self._edge]
            )
            return rows * 0 if result is None else widened(result).reshape(rows.shape)

        return product, widened(first.detach()).reshape(len(first), -1)

    def _diagonals(self, at_output: Tensor | None, names: Sequence[str]) -> Diagonals:
        if at_output is None:
            return {}
        return self.rows.diagonals({self._edge: at_output.reshape(shape_of(self._edge))}, names)

    def exact(self, names: Sequence[str], tick: Tick) -> Diagonals:
        if self._chain is not None:
            grads = self.gradient([(node, 0) for node, _ in self._chain], False)
            return self._diagonals(along_chain(self._chain, grads), names)
        at_output = _diagonal(*self._operator(), self.step, lambda n: tick(n * self.cost))
        return self._diagonals(at_output, names)

    def probe(self, names: Sequence[str], generator: Generator) -> Diagonals:
        operator, like = self._operator()
        signs = signs_like(like, generator)
        return self._diagonals(operator(signs) * signs, names)
