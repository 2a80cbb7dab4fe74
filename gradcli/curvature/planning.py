"""Splitting one batch's diagonal into terms, and choosing which of them to compute exactly."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradcli.curvature.factors import Factor, edge_of, factor_of
from gradcli.curvature.products import Autograd, Differences, Operator, used_outputs
from gradcli.curvature.single_rows import SingleRows
from gradcli.curvature.structure import NODE_COST, Nodes, curved, frontier, under, work
from gradcli.curvature.terms import AtOutputs, AtWeights, ByAutograd, ByRules, GaussNewton, Term
from gradcli.engine.backward import pulled_back
from gradcli.engine.capture import Capture
from gradcli.engine.chunks import step_for
from gradcli.engine.cut import Cut
from gradcli.engine.engine import Engine
from gradcli.engine.graph import Edge, Graph, walk
from gradcli.engine.session import Run
from gradcli.errors import InputError
from gradcli.precision import working

# In multiplications, of which two processor cores do about 5e10 a second.
_AFFORDABLE, HOUR = 1.5e12, 2e14
_GPU_SPEEDUP = 100
# No more than an estimate would take in any case.
_FEW_PASSES = 32

Job = tuple[Term, list[str]]


class Plan(NamedTuple):
    """The terms to compute exactly and those to probe, each with the parameters concerned."""

    exact: list[Job]
    probed: list[Job]


def speed(device: torch.device) -> int:
    """How much more work the device affords than two processor cores."""
    return _GPU_SPEEDUP if device.type == "cuda" else 1


def vectorised_passes(source: Run | Autograd | Differences, weights: int) -> int:
    """How many backward passes over one batch to make in one call."""
    if isinstance(source, Differences):
        return 1
    run = source if isinstance(source, Run) else source.run
    return min(256, step_for(run.watch.footprint + weights, run.losses.device))


def _reached(graph: Graph, parameters: Iterable[str]) -> list[str]:
    """A custom function can use a parameter that is not in the graph."""
    return list(parameters if graph.opaque else graph.leaves.values())


class Planner:
    """Plans each batch from its own graph and from counts alone, so every pass plans alike.

    Attributes:
        may_multiply: Whether even the GGN would gain from products with a vector.
    """

    def __init__(self, engine: Engine, kind: str, method: str) -> None:
        self._session, self._sizes = engine.session, engine.sizes
        self._kind, self._method = kind, method
        self._capture = Capture(engine.session, engine.batches, surrogate=True)
        self.may_multiply = method == "exact"
        if engine.batches.probed is not None:  # so that the engine's checks run on few samples
            probe = self._session.forward(engine.batches.probed)
            if factor := self._factor(probe, walk(probe.losses.grad_fn)):
                self._cut(probe, factor)
                self.may_multiply = self._fewer_weights(self._sizes, probe, factor)

    def _fewer_weights(self, names: Iterable[str], run: Run, factor: Factor) -> bool:
        """Whether an exact diagonal takes fewer products by weight than passes by output."""
        weights = sum(self._sizes[name] for name in names)
        return self._method == "exact" and 2 * weights * len(run.group) < factor.rank(1)

    def _factor(self, run: Run, nodes: Nodes) -> Factor | None:
        outputs = used_outputs(self._session, run)
        return factor_of(nodes, run.losses, outputs, self._kind == "hessian") if outputs else None

    def plan(self, run: Run, products: Autograd | Differences | None) -> Plan:
        """`products` may be None for the GGN of a loss whose second derivative needs no check."""
        session = self._session
        if run.losses.grad_fn is None:
            return Plan([], [])
        graph = Graph(run.losses, session.parameters)
        step = vectorised_passes(products or run, sum(self._sizes.values()))
        cost = work(graph.nodes) + NODE_COST * len(graph.nodes) / step
        names = _reached(graph, session.parameters)
        if isinstance(products, Differences):
            operator = partial(products.operator, self._kind)
            terms = self._at_weights(names, operator, 3 * cost, step)
        else:
            terms = self._split(run, graph, products, cost, step)
        scale = len(session.positions) / len(run.group) / speed(session.device)
        return self._chosen(terms, scale)

    def _at_weights(
        self,
        names: Iterable[str],
        operator: Callable[[Sequence[str]], Operator],
        cost: float,
        step: int,
    ) -> list[Term]:
        """A term per layer. Probing all layers at once takes tens of times as many probes."""
        layers = defaultdict(list)
        for name in names:
            layers[name.rpartition(".")[0]].append(name)
        zero = torch.zeros((), dtype=working(self._session.dtype), device=self._session.device)
        return [
            AtWeights(each, 2 * cost, operator, self._sizes, zero, step) for each in layers.values()
        ]

    def _split(
        self, run: Run, graph: Graph, products: Autograd | None, cost: float, step: int
    ) -> list[Term]:
        """The Gauss-Newton terms and, for the Hessian, those of the rest."""
        session, hessian = self._session, self._kind == "hessian"
        names, factor = _reached(graph, session.parameters), self._factor(run, graph.nodes)
        if products is not None:
            tops = set(factor.edges if factor else ())
            # A loss that takes a weight itself has curvature that is in neither part.
            stops = frontier(graph.nodes, [edge_of(run.losses)], lambda edge: edge not in tops)
            bypassed = hessian and any(node in graph.leaves for node, _ in stops)
            if bypassed or (factor and self._fewer_weights(names, run, factor)):
                return self._at_weights(names, partial(products.operator, self._kind), cost, step)
        if factor is None:
            return []

        model = under(graph.nodes, factor.edges)
        cut = self._cut(run, factor)
        rows = cut and SingleRows(cut, model, self._sizes)
        looped = [name for name in names if cut is None or name not in cut.parameters]
        terms: list[Term] = [ByAutograd(looped, 2 * cost, factor, 1, session.parameters)]
        if cut and rows:
            ruled = [name for name in names if name in cut.parameters]
            terms.append(ByRules(ruled, 2.5 * cost, factor, len(run.group), cut, rows, self._sizes))
        if not hessian:
            return terms

        # H − GGN is the Hessian of the outputs weighted by the loss's gradient, held fixed.
        assert products is not None
        seeds: Sequence = pulled_back([run.losses.sum()], None, factor.edges)
        bent = [
            name
            for name, is_bent in zip(graph.leaves.values(), curved(model, list(graph.leaves)))
            if is_bent
        ]
        single: dict[Edge, list[str]] = defaultdict(list)
        for name in bent:
            if rows and name in rows.edges:
                single[rows.edges[name]].append(name)
        rest = [name for name in bent if not (rows and name in rows.edges)]

        @cache
        def first_derivatives() -> dict[str, Tensor | None]:
            parameters = [session.parameters[name] for name in rest]
            return dict(zip(rest, pulled_back(factor.edges, seeds, parameters, True)))

        def remainder(chosen: Sequence[str]) -> Operator:
            return products.through(first_derivatives(), chosen)

        gradient = partial(pulled_back, factor.edges, seeds)
        terms += [
            AtOutputs(each, 2 * cost, rows, gradient, step) for each in single.values() if rows
        ]
        return terms + self._at_weights(rest, remainder, cost, step)

    def _cut(self, run: Run, factor: Factor) -> Cut | None:
        """The sites and their owners for any seed. The loss's own gradient has too many zeros."""
        count = len(run.group)
        if count > 1 and not factor.separates(count):
            return None
        generator = torch.Generator(self._session.device).manual_seed(0)
        weighted = (a * torch.empty_like(a).normal_(generator=generator) for a in factor.anchors)
        surrogate = torch.stack([part.reshape(count, -1).sum(1) for part in weighted]).sum(0)
        return self._capture.cut(replace(run, losses=surrogate))[0]

    def _chosen(self, terms: list[Term], scale: float) -> Plan:
        """`scale` takes the cost on this batch to that on all the data, for two processor cores."""
        terms = [term for term in terms if term.names]
        if self._method == "exact":
            _require_feasible(sum(t.passes(t.names) * t.cost for t in terms) * scale)
            return Plan([(term, term.names) for term in terms], [])

        plan, inexact = Plan([], []), set[str]()
        auto = self._method == "auto"
        for term in terms:
            if isinstance(term, GaussNewton):
                passes = term.passes(term.names)
                few = passes <= _FEW_PASSES and (auto or self._kind == "hessian")
                exact = few or (auto and passes * term.cost * scale <= _AFFORDABLE)
                (plan.exact if exact else plan.probed).append((term, term.names))
                inexact.update(() if exact else term.names)

        # Cheapest first. A layer's weight and bias share the passes at its output.
        offers = [
            (term, names)
            for term in terms
            if not isinstance(term, GaussNewton)
            for names in (
                [[name] for name in term.names] if isinstance(term, AtWeights) else [term.names]
            )
        ]
        left, probed = _AFFORDABLE, dict[int, Job]()
        for term, names in sorted(offers, key=lambda offer: offer[0].passes(offer[1])):
            passes = term.passes(names)
            price = passes * term.cost * scale
            if auto and (passes == 1 or (price <= left and inexact.isdisjoint(names))):
                left -= price
                plan.exact.append((term, names))
            else:
                probed.setdefault(id(term), (term, []))[1].extend(names)
        plan.probed.extend(probed.values())
        return plan


def _require_feasible(cost: float) -> None:
    if cost > HOUR:
        raise InputError(
            f"--method exact would take about {cost / HOUR:,.0f} hours on this model and data. "
            "Use --method auto, which estimates where it must, or narrow --params and --limit."
        )
