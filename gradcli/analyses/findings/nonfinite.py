"""`nonfinite`: which samples give a NaN or an infinity, and where it first appears."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradcli.analyses.findings.anatomy import layers_of
from gradcli.analyses.findings.evidence import Evidence
from gradcli.analyses.findings.finding import Finding, named_samples
from gradcli.analyses.grouping import ROOT, group_of
from gradcli.curvature.structure import operation
from gradcli.engine.batches import INTERACTING_BATCH
from gradcli.engine.engine import Engine
from gradcli.engine.graph import Node, kind, walk
from gradcli.engine.loop import plain_gradients
from gradcli.engine.session import Run, Session
from gradcli.errors import counted, listing
from gradcli.loading.items import is_real, leaves

_FAULTS = "Look there for a log, root or division at zero, or an overflow"


def nonfinite(engine: Engine, evidence: Evidence) -> Iterator[Finding]:
    """A finding for each way to fail: by the inputs, in the forward pass, or in the backward."""
    session, bad_input = engine.session, evidence.seen.columns["bad_input"]
    failed = np.isin(session.positions, evidence.nonfinite)
    forward = ~np.isfinite(evidence.seen.columns["loss"])
    # Where samples interact, one bad input spoils its whole batch.
    spread = engine.batches.behaviour.interacting and (failed & bad_input).any()
    rest = failed & ~bad_input & (not spread)
    for chosen, what in (
        (failed & bad_input, "input"),
        (rest & forward, "loss"),
        (rest & ~forward, "gradient"),
    ):
        if positions := session.positions[chosen].tolist():
            place, cause = _traced(engine, positions, what)
            advice = f"The {what} is not finite for {counted(len(positions), 'sample')}. {cause}"
            if spread:
                advice += f" Through their batches they spoil {counted(failed.sum(), 'sample')}."
            where = named_samples(session.samples, positions) + (place and f"; layer {place}")
            yield Finding("error", "nonfinite", where, len(positions), advice)


def _traced(engine: Engine, positions: list[int], what: str) -> tuple[str, str]:
    """Run the first such sample again. Returns the first layer at fault, if any, and advice."""
    session, chosen = engine.session, positions[:1]
    if engine.batches.behaviour.in_batch:
        chosen = list(dict.fromkeys([*positions, *session.positions[:2].tolist()]))
    with ExitStack() as hooks:
        calls: list[tuple[str, bool, bool]] = []
        for name, module in session.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(_note, calls, name)))
        run = session.forward(session.read(chosen[:INTERACTING_BATCH]), watched=False)
    if what == "gradient":
        return _in_backward(session, run)
    # A module ends after those that it calls, so this is the innermost.
    layer, arrived = next(((name or ROOT, given) for name, given, out in calls if out), ("", False))
    if what == "input":
        return layer, "Fill in the missing values, or drop these samples."
    own = (
        session.model.get_submodule(layer).state_dict(prefix=f"{layer}.")
        if layer not in ("", ROOT)
        else {}
    )
    state = {**own, **dict(session.model.named_parameters())}
    if broken := [name for name, tensor in state.items() if _is_bad(tensor)]:
        return group_of(broken[0], "layer"), (
            f"The weights hold NaN or infinity: {listing(broken, 3)}. "
            "Go back to an earlier checkpoint, and lower the learning rate or clip the gradient."
        )
    if not layer:
        if _is_bad(run.batch.target):
            return "", "Nor is the target. Fill it in, or drop these samples."
        return "", f"It starts in the loss, or at an output of -inf. {_FAULTS}."
    side = "just before" if arrived else "inside"
    return layer, f"It starts {side} {layer}. {_FAULTS}; --dtype float64 tells which."


def _is_bad(value: Any) -> bool:
    """Whether it holds a NaN or +inf. Masks are made of -inf."""
    dense = (part for part in leaves(value) if is_real(part) and part.layout == torch.strided)
    return any(not (part < torch.inf).all() for part in dense)


def _note(calls: list[Any], name: str, module: nn.Module, inputs: Any, output: Any) -> None:
    calls.append((name, _is_bad(inputs), _is_bad(output)))


def _in_backward(session: Session, run: Run) -> tuple[str, str]:
    sources: list[Node] = []

    def note(node: Node, given: tuple[Tensor | None, ...], _: Any) -> None:
        if any(part is not None and not part.to_dense().isfinite().all() for part in given):
            sources.append(node)

    layers, loss = layers_of(session, run), run.losses.sum()
    with ExitStack() as hooks:
        for node, inputs in walk(loss.grad_fn).items():
            if inputs:
                hooks.enter_context(node.register_hook(partial(note, node)))
        grads = plain_gradients(loss, session.parameters)
    spoiled = [
        layer.name
        for layer in reversed(layers)
        if any(not grads[name].isfinite().all() for name in layer.parameters if name in grads)
    ]
    if not (spoiled and sources):
        return "", f"The loss is finite. {_FAULTS}; --dtype float64 tells which."
    return spoiled[0], (
        f"The loss is finite, but the derivative of {operation(sources[0]) or kind(sources[0])} is "
        f"not, and it spoils {listing(spoiled, 4)}. Keep its input off the singular point, as "
        "in sqrt(x + 1e-8); a torch.where afterwards does not help."
    )
