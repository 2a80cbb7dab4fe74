"""`input_scale`: features that reach the weights on a large scale."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradcli.analyses.findings.evidence import Seen, inputs_of
from gradcli.analyses.findings.finding import Finding
from gradcli.engine.session import Group, Session
from gradcli.errors import counted, listing
from gradcli.loading.items import is_real, leaves

_WIDEST = 10
_PRODUCTS = (
    *("linear", "bilinear", "conv", "matmul", "__matmul__", "mm", "bmm", "addmm", "mv", "einsum"),
    *("tensordot", "lstm", "gru", "rnn_", "multi_head_attention"),
)


def input_scale(session: Session, seen: Seen, probe: Group) -> Iterator[Finding]:
    """A finding for each input with a wide feature, unless the model itself scales it down."""
    widest: dict[str, np.ndarray] = {}
    for (name, _), sums in seen.sums.items():
        spreads = _spreads(sums)
        if spreads.max() > (widest[name].max() if name in widest else _WIDEST):
            widest[name] = spreads
    if not widest:
        return
    with _Operands() as operands:
        run = session.forward(probe, watched=False)
    inputs = inputs_of(run)
    for name, spreads in widest.items():
        if name in inputs and operands.scaled_down(_peak(inputs[name])):
            continue
        wide = np.argsort(-spreads, kind="stable")[: np.count_nonzero(spreads > _WIDEST)].tolist()
        labels = session.samples.features
        if labels is not None and len(labels) == len(spreads) and len(inputs) == 1:
            where = listing([labels[index] for index in wide], 5)
        else:
            where = listing([f"{name}[{i}]" for i in wide], 5) if len(spreads) > 1 else name
        which = f" in {counted(len(wide), 'feature')}" if len(spreads) > 1 else ""
        advice = (
            f"The input's standard deviation is over {_WIDEST}{which}, up to {spreads.max():.3g}. "
            "Large inputs saturate units and force a small learning rate. Standardise them or set "
            "data.scale; for a trained model, prepare them as in its training."
        )
        yield Finding("warning", "input_scale", where, float(spreads.max()), advice)


def _spreads(sums: Tensor) -> np.ndarray:
    count, total, squares = sums.cpu().numpy()
    with np.errstate(all="ignore"):
        deviations = squares - total**2 / count
        # What is left of a large constant is rounding.
        deviations[~(deviations > 1e-13 * squares)] = 0
    return np.sqrt(deviations / np.maximum(count - 1, 1))


def _peak(values: Tensor) -> float:
    return float(values.detach().nan_to_num(0, 0, 0).abs().max())


class _Operands(TorchFunctionMode):
    """Notes the largest element that each product of a forward pass takes."""

    def __init__(self) -> None:
        super().__init__()
        self._first: list[float] = []
        self._later: list[float] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").startswith(_PRODUCTS):
            opening = not self._first
            for operand in filter(is_real, leaves(args[:3])):
                weight = operand if operand._base is None else operand._base
                if operand.numel() and not (operand.is_sparse or isinstance(weight, nn.Parameter)):
                    first = opening or not operand.requires_grad
                    (self._first if first else self._later).append(_peak(operand))
        return func(*args, **kwargs or {})

    def scaled_down(self, peak: float) -> bool:
        """Whether an input whose largest element is `peak` was small when it met a weight."""
        joins_later = any(math.isclose(peak, other, rel_tol=1e-6) for other in self._later)
        return max(self._first, default=math.inf) <= _WIDEST < peak and not joins_later
