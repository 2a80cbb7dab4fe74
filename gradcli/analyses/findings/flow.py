"""Whether gradient gets to each layer: `unreached`, `dead_units`, `vanishing` and `exploding`."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from gradcli.analyses.findings.anatomy import Layer
from gradcli.analyses.findings.evidence import Signal
from gradcli.analyses.findings.finding import Finding, Severity
from gradcli.analyses.findings.waking import woken
from gradcli.engine.engine import Engine
from gradcli.errors import counted, listing

_DEAD = 0.9
_VANISHED, _FAINT = 1e-6, 1e-4
_EXPLODED = 30
# With fewer samples than this, a healthy sparse layer leaves most units unused.
_FEW_SAMPLES = 10
_MOST_ROWS = 8

Signals = Mapping[str, Signal]


def unreached(engine: Engine, layers: Sequence[Layer]) -> Iterator[Finding]:
    """The parameters that are in no sample's graph, by layer."""
    reached = engine.capture.reached
    groups = [[name for name in layer.parameters if name not in reached] for layer in layers]
    groups = [names for names in groups if names]
    if len(groups) > _MOST_ROWS:
        groups = [[name for names in groups for name in names]]
    for names in groups:
        if all("pooler" in name for name in names):
            advice = "This is harmless for a pooler whose output the task does not use, as in BERT"
        else:
            advice = (
                "Check that forward calls it, with no detach(), .data or no_grad on the way. If it "
                "is unused on purpose, as BERT's pooler often is, that is harmless"
            )
        yield _no_gradient(engine, names, "The loss does not depend on", advice)


def _no_gradient(engine: Engine, names: list[str], cause: str, advice: str) -> Finding:
    count = sum(engine.sizes[name] for name in names)
    advice = (
        f"{cause} {counted(count, 'trainable weight')} here. {advice}: freeze it, or list it under "
        "params.exclude."
    )
    return Finding("warning", "unreached", listing(names, 20), count, advice)


def dead_units(
    engine: Engine, layers: Sequence[Layer], signals: Signals, positions: np.ndarray
) -> tuple[list[Finding], list[str]]:
    """Layers whose units get no gradient from `positions`, nor would after a first step; notes."""
    reached = engine.capture.reached
    layers = [layer for layer in layers if not reached.isdisjoint(layer.parameters)]
    last = min((layer.depth for layer in layers if layer.matrix and layer.depths), default=-1)

    def dead(among: Sequence[Layer], known: Sequence[Signals]) -> list[tuple[Layer, float]]:
        # A loss may well read only a few of the outputs.
        shares = [(layer, _dead_share(layer, known)) for layer in among]
        return [(x, share) for x, share in shares if share >= (1 if x.depth == last else _DEAD)]

    if not (found := dead(layers, [signals])):
        return [], []
    later, stepped = woken(engine, positions)
    before, found = len(found), dead([layer for layer, _ in found], [signals, *later])
    notes = []
    if stepped and len(found) < before:
        notes.append(
            f"Until the first step no gradient gets to {counted(before - len(found), 'layer')}, as "
            f"expected behind weights that start at zero: {listing(stepped, 3)}."
        )
    if units := [(layer, share) for layer, share in found if layer.axes]:
        return list(_dead_findings(units, len(positions))), notes
    names = [name for layer, _ in found for name in layer.parameters]
    advice = "Look for a mask, a factor of zero or a step function on the way. If that is intended"
    cause = "Every sample gives exactly zero gradient to"
    return [_no_gradient(engine, names, cause, advice)] if names else [], notes


def _dead_share(layer: Layer, known: Sequence[Signals]) -> float:
    """Where the units are unknown, the layer counts as one."""
    if not layer.axes:
        return float(not any(each[name].nonzero for each in known for name in layer.parameters))
    live = [each[name].live[axis] for each in known for name, axis in layer.axes.items()]
    return int((~torch.stack(live).any(0)).sum()) / len(live[0])


def _dead_findings(dead: Sequence[tuple[Layer, float]], count: int) -> Iterator[Finding]:
    rows = [([layer.name], share) for layer, share in dead]
    if len(rows) > _MOST_ROWS:
        rows = [([layer.name for layer, _ in reversed(dead)], min(share for _, share in dead))]
    for names, share in rows:
        units = "its units" if len(names) == 1 else f"the units of each of {len(names)} layers"
        advice = f"{math.floor(100 * share)}% of {units} get zero gradient on every sample."
        if share < 1 and count < _FEW_SAMPLES:
            advice += f" That can be chance with {counted(count, 'sample')}: use more."
            yield Finding("hint", "dead_units", listing(names, 20), share, advice)
            continue
        advice += (
            " They, or the units after them, are dead or saturated. Check the initialisation, "
            "lower the learning rate, or use LeakyReLU or GELU."
        )
        yield Finding("warning", "dead_units", listing(names, 20), share, advice)


def vanishing(
    engine: Engine, layers: Sequence[Layer], signals: Signals
) -> tuple[list[Finding], bool]:
    """The first layer's gradient against the last's, and whether it sinks out of the dtype's range.

    Of several layers at either end, those count that make the ratio largest.
    """
    sizes = {layer.name: _rms(engine, layer, signals) for layer in layers}
    layers = [layer for layer in layers if layer.matrix and layer.depths and sizes[layer.name]]
    end = min((min(layer.depths) for layer in layers), default=0)
    # A weight that is used at both ends, as a tied embedding is, says nothing of the first.
    inner = [layer for layer in layers if min(layer.depths) > end]
    if not inner:
        return [], False
    first = max(inner, key=lambda layer: (layer.depth, sizes[layer.name])).name
    last = min(layers, key=lambda layer: (min(layer.depths), sizes[layer.name])).name
    ratio = sizes[first] / sizes[last]
    if not ratio < _FAINT:
        return [], False
    advice = (
        f"Its gradient RMS is {ratio:.2g} of that in layer {last}, the last. "
        f"{'' if ratio < _VANISHED else 'This may still train. If it does not: '}"
        "Replace sigmoid or tanh with ReLU or GELU, use Kaiming initialisation, or add "
        "normalisation or residual connections."
    )
    severity: Severity = "warning" if ratio < _VANISHED else "hint"
    underflows = sizes[first] < torch.finfo(engine.session.dtype).tiny and ratio < _VANISHED
    return [Finding(severity, "vanishing", first, ratio, advice)], underflows


def _rms(engine: Engine, layer: Layer, signals: Signals) -> float:
    """A lookup table's is over the rows in use."""
    counts = (engine.sizes[n] if layer.axes else signals[n].nonzero for n in layer.parameters)
    return math.sqrt(sum(signals[name].square for name in layer.parameters) / max(1, sum(counts)))


def exploding(engine: Engine, layers: Sequence[Layer], signals: Signals) -> Iterator[Finding]:
    """The layer whose gradient is largest for its weights. Zeroed layers and tokens stay out."""
    ratios, parameters = {}, engine.session.parameters
    for layer in layers:
        weights = [parameters[name].detach() for name in layer.parameters]
        if any(w.ndim > 1 and (layer.axes or w.squeeze().ndim > 1) and w.any() for w in weights):
            size = math.hypot(
                *(float(weight.abs().norm(dtype=torch.float64)) for weight in weights)
            )
            ratios[layer.name] = math.sqrt(sum(signals[n].square for n in layer.parameters)) / size
    if large := [name for name in ratios if ratios[name] > _EXPLODED]:
        worst = max(large, key=lambda name: ratios[name])
        others = f" ({len(large)} layers are over {_EXPLODED})" if len(large) > 1 else ""
        advice = (
            f"Its gradient's norm is {ratios[worst]:.3g} times its weights'{others}. Healthy large "
            "models can reach this. If the loss jumps or diverges, clip the gradient, warm the "
            "learning rate up, or initialise smaller."
        )
        yield Finding("hint", "exploding", worst, ratios[worst], advice)
