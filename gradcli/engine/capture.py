"""From a forward pass to per-sample gradients, each parameter by the cheapest path that holds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gradcli.engine.backward import Place, pulled_back
from gradcli.engine.batches import Batches
from gradcli.engine.behaviour import Restart
from gradcli.engine.chunks import spans
from gradcli.engine.cut import Contribution, Cut, Outputs, Path, contributions, gathered
from gradcli.engine.forms import Dense
from gradcli.engine.gradients import Gradients
from gradcli.engine.graph import Edge, Graph, Site, SiteKey, is_opaque, kind, shape_of
from gradcli.engine.layouts import Layouts
from gradcli.engine.loop import each_sample, flat_real
from gradcli.engine.memory import is_out_of_memory, uncounted
from gradcli.engine.pieces import Piece
from gradcli.engine.session import Run, Session
from gradcli.engine.tally import Tally
from gradcli.engine.verify import Weighted, disagreeing
from gradcli.layers.solvers import NotConverged

# The elements of looped gradients that are held at once.
_LOOP_ELEMENTS = 1 << 25


def counts_the_batch(node: object) -> bool:
    """Whether the node's backward divides by how often the whole batch used a row."""
    return kind(node).startswith("Embedding") and getattr(node, "_saved_scale_grad_by_freq", False)


class Capture(Tally):
    """Holds what earlier batches have shown.

    With `surrogate`, the runs' losses are stand-ins that a new forward pass would not reproduce.

    Attributes:
        reasons: Why each parameter that has been on the loop was.
        reached: The parameters that some loss has depended on.
    """

    MAXIMA = ("reasons", "reached", "_generic")

    def __init__(self, session: Session, batches: Batches, surrogate: bool = False) -> None:
        self._session, self._batches = session, batches
        self._layouts = Layouts(sum(p.nbytes for p in session.parameters.values()))
        self._shared: set[SiteKey] = set()
        self._verified: set[tuple[str, object]] = set()
        self._learned = False
        self._probe_looped: dict[str, str] = {}
        self._surrogate = self._suspected = surrogate
        self._always_looped = {
            name: "complex numbers" if parameter.is_complex() else "a gradient hook"
            for name, parameter in session.parameters.items()
            if parameter.is_complex() or parameter._backward_hooks
        }
        self._generic: set[str] = set()
        self.reasons: dict[str, str] = {}
        self.reached: set[str] = set()

    def path(self, name: str) -> Path:
        """The slowest path that the parameter has taken."""
        return "loop" if name in self.reasons else "generic" if name in self._generic else "rule"

    def learn(self) -> None:
        """Run the self-checks on the probe, once, so that larger batches like it need none."""
        if self._learned:
            return
        batches, self._learned = self._batches, True
        if batches.probed is not None:
            self._probe_looped = self.cut(batches.probe or self._session.forward(batches.probed))[1]

    def loops_none(self) -> bool:
        """Whether the probe needed the loop for no parameter."""
        self.learn()
        return not self._probe_looped

    def gradients(self, run: Run) -> Iterator[Gradients]:
        """The run's gradients; in several parts where looped ones would not fit in memory."""
        self.learn()
        with uncounted():
            cut, looped = self.cut(run)
        pieces = {n: cut.pieces.get(n, []) if cut else [] for n in self._session.parameters}
        del cut
        whole = Gradients(run.group.positions, run.losses.detach(), run.columns, pieces)
        if not looped:
            yield whole
            return
        self.reasons.update(looped)
        session, in_batch = self._session, self._batches.behaviour.in_batch
        numel = sum(math.prod(session.shapes[name]) for name in looped)
        for span in spans(len(whole), max(1, _LOOP_ELEMENTS // numel)):
            values: dict[str, Tensor] = {}
            for row, grads in enumerate(each_sample(session, run, span, looped, in_batch)):
                for name, grad in grads.items():
                    if name not in values:
                        values[name] = grad.new_zeros(len(span), *session.shapes[name])
                    values[name][row] = grad.view(session.shapes[name])
            self.reached.update(values)
            part = whole.take(span)
            dense = {name: [Piece(Dense.of(tensor))] for name, tensor in values.items()}
            yield replace(part, pieces={**part.pieces, **dense})

    def cut(self, run: Run) -> tuple[Cut | None, dict[str, str]]:
        """The cut for the parameters that pass every check, and the reason for each other one."""
        looped = dict(self._always_looped)
        if run.losses.grad_fn is None or len(looped) == len(self._session.parameters):
            return None, looped
        try:
            return self._checked_cut(run, looped), looped
        except Exception as error:
            if isinstance(error, Restart | NotConverged) or is_out_of_memory(error):
                raise
            # Such as a custom backward that cannot run twice. The loop raises any real fault.
            reason = f"{type(error).__name__} in a backward pass"
            return None, dict.fromkeys(self._session.parameters, reason)

    def _unlooped(self, looped: dict[str, str]) -> dict[str, Tensor]:
        return {name: p for name, p in self._session.parameters.items() if name not in looped}

    def _checked_cut(self, run: Run, looped: dict[str, str]) -> Cut:
        """Apply the rules, adding to `looped` the parameters for which they cannot be used."""
        graph = Graph(run.losses, self._session.parameters)
        self.reached.update(graph.leaves.values())
        sites, known = self._owned_sites(run, graph, looped)
        parts = list(contributions(sites, self._unlooped(looped).keys()))
        for site, use, _, path in parts:
            if path == "generic" and self._loop_is_cheaper(run, graph, use.edge, sites[site]):
                looped.update(dict.fromkeys(use.sources, f"no rule for {kind(site.node)}"))
            elif path == "generic":
                self._generic.update(use.sources)
        pieces = gathered(graph, parts, self._unlooped(looped))
        self._verify(run, graph, sites, parts, pieces, known)
        looped.update(self._always_looped)
        parameters = self._unlooped(looped)
        return Cut(graph, sites, parameters, {name: pieces[name] for name in parameters})

    def _verify(
        self,
        run: Run,
        graph: Graph,
        sites: dict[Site, Outputs],
        parts: list[Contribution],
        pieces: dict[str, list[Piece]],
        known: Weighted | None,
    ) -> None:
        """Run the sum check on parameters that are used in a new way, and loop those that fail."""
        ways: set[tuple[str, object]] = {
            (name, (site.key[0], use.slot, kind(use.edge[0]), path))
            for site, use, _, path in parts
            for name in use.sources & pieces.keys()
        }
        custom = {(name, function) for function in graph.opaque for name in pieces}
        new = (ways | custom) - self._verified
        doubted = {name: pieces[name] for name in sorted({name for name, _ in new})}
        if not doubted:
            return
        site_grads: dict[str, list[Tensor]] = defaultdict(list)
        for site, outputs in sites.items():
            for name in site.sources:
                site_grads[name] += [grad for grad, _ in outputs.values()]
        separable = not (self._batches.behaviour.in_batch or self._surrogate)
        alone = separable and bool(custom & new)
        failed = disagreeing(self._session, run, doubted, site_grads, alone, known)
        if failed is not None:
            self._verified |= new
            self._always_looped.update(dict.fromkeys(failed, "a failed self-check"))

    def _checked_with_owners(
        self, run: Run, graph: Graph, looped: dict[str, str]
    ) -> dict[str, Tensor]:
        """On the probe, the pass that measures owners can give the sum check's reference too."""
        first = not self._verified and run.group is self._batches.probed
        return self._unlooped(looped) if first and not graph.opaque else {}

    def _owned_sites(
        self, run: Run, graph: Graph, looped: dict[str, str]
    ) -> tuple[dict[Site, Outputs], Weighted | None]:
        """The sites whose rows each have one owner, with their output gradients."""
        while True:
            sites = graph.cut(run.watch.constant, self._shared)
            looped.update(dict.fromkeys(graph.sources.get(graph.root, ()), "no per-sample rows"))
            for site in sites:
                if reason := _beyond_rules(site):
                    looped.update(dict.fromkeys(site.sources, reason))
            sites = [site for site in sites if not site.sources <= looped.keys()]
            ports = {edge: (site.key, edge[1]) for site in sites for edge in site.outputs}
            backward = _SiteBackward(run.losses, self._checked_with_owners(run, graph, looped))
            grads = {
                edge: grad
                for edge, grad in zip(ports, backward(list(ports), None))
                if grad is not None and grad.numel()
            }
            owners = self._layouts.owners(run, ports, grads, backward)
            unowned = [
                site for site in sites if any(owners.get(e, ...) is None for e in site.outputs)
            ]
            if not self._demoted(run, graph, unowned, grads):
                break
        for site in unowned:
            looped.update(dict.fromkeys(site.sources, "rows that several samples share"))
        outputs = {
            site: {e[1]: (grads[e], own) for e in site.outputs if (own := owners.get(e))}
            for site in sites
        }
        return {site: found for site, found in outputs.items() if found}, backward.weighted

    def _demoted(
        self, run: Run, graph: Graph, unowned: list[Site], grads: dict[Edge, Tensor]
    ) -> bool:
        """Look for why sites have no owners, and say whether some have become weights for it."""
        unowned = [
            site
            for site in unowned
            if all(grads[edge].isfinite().all() for edge in site.outputs if edge in grads)
        ]
        if unowned and not self._suspected and run.group is not self._batches.probed:
            self._suspected = True
            self._batches.examine(run)
        shared = {site.key for site in unowned if site.first}
        # Rows also lose their owners to a backward that mixes samples or is not linear.
        if not shared or self._batches.behaviour.interacting or graph.opaque or run.watch.hooked:
            return False
        self._shared |= shared
        return True

    def _loop_is_cheaper(self, run: Run, graph: Graph, weight: Edge, outputs: Outputs) -> bool:
        """For each sample, `generic` runs one node on the whole batch and the loop a whole pass.

        Both are counted roughly, in elements touched.
        """
        if self._batches.behaviour.in_batch:
            return False
        grad, owners = next(iter(outputs.values()))
        rows = 1 if owners.axis is None else grad.shape[owners.axis]
        node = grad.numel() + rows * math.prod(shape_of(weight)) / 16
        weights = sum(parameter.numel() for parameter in self._session.parameters.values())
        return node > weights + run.watch.footprint / owners.count + 20_000 * len(graph.nodes)


def _beyond_rules(site: Site) -> str | None:
    """Why the site's backward cannot be taken apart by sample, if so."""
    if kind(site.node) == "CppFunction":
        return "TorchScript or a C++ extension"
    if is_opaque(site.node):
        return f"the custom function {kind(site.node)}"
    if counts_the_batch(site.node):
        return "scale_grad_by_freq"
    if any(output.dtype.is_complex for output in site.node._input_metadata):
        return "complex numbers"
    return None


@dataclass
class _SiteBackward:
    """A backward pass that stops at the given edges, and so computes no weight gradient.

    Only a pass with weights goes on to the `parameters`, and leaves their gradients in `weighted`.
    """

    losses: Tensor
    parameters: dict[str, Tensor]
    weighted: Weighted | None = None

    def __call__(self, edges: Sequence[Edge], weights: Tensor | None) -> Sequence[Any]:
        if weights is None:
            return pulled_back([self.losses.sum()], None, edges)
        places: list[Place] = [*edges, *self.parameters.values()]
        grads = pulled_back([(self.losses * weights).sum()], None, places)
        if self.parameters:
            named = zip(self.parameters, grads[len(edges) :])
            self.weighted = weights, {n: flat_real(grad) for n, grad in named if grad is not None}
        return grads[: len(edges)]
