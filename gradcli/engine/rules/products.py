"""Matrix products, to which `linear`, `matmul`, `einsum` and recurrent layers all come down."""

from gradcli.engine import kernels
from gradcli.engine.chunks import pick, step_for
from gradcli.engine.forms import Form, Outer, lazily_dense
from gradcli.engine.graph import kind
from gradcli.engine.rules.elementwise import summed
from gradcli.engine.rules.registry import Call, rule

# The names of each node's inputs, in order. A bias, if any, comes first.
_INPUTS = {
    "MmBackward0": ("self", "mat2"),
    "BmmBackward0": ("self", "mat2"),
    "MvBackward0": ("self", "vec"),
    "AddmmBackward0": ("bias", "mat1", "mat2"),
    "BaddbmmBackward0": ("bias", "batch1", "batch2"),
    "AddmvBackward0": ("bias", "mat", "vec"),
}


@rule(*_INPUTS)
def product(call: Call) -> Form | None:
    """For Y = XW the gradient is XᵀG, and for Y = WX it is GXᵀ, over the sample's own part."""
    names = _INPUTS[kind(call.node)]
    is_bias, on_right = names[call.slot] == "bias", call.slot == len(names) - 1
    factor = call.saved("beta" if is_bias else "alpha") if len(names) == 3 else 1
    grad = call.grad if factor == 1 else call.grad * factor
    if is_bias:
        return summed(call, grad, call.shape)
    other = call.saved(names[-2] if on_right else names[-1])
    if grad.ndim == 1:
        grad, other = grad[:, None], other if on_right else other[:, None]
    axis = grad.ndim - (2 if on_right else 1)
    if not call.separates(axis):
        return None
    grad, other = call.split(grad), call.split(other)
    large = on_right and grad.ndim == 3 and grad.shape[1] > 1 and grad.numel() >= kernels.LEAST
    if large and (rows := kernels.live_rows(grad, other)) is not None:
        grad, other = grad[:, rows], other[:, rows]
    left, right = (other, grad) if on_right else (grad.mT, other.mT)
    if left.ndim == 3:
        return Outer(left, right)
    if left.shape[1] == 1:
        return Outer(left[:, 0], right[:, 0])
    numel = left.shape[1] * left.shape[3] * right.shape[3]
    return lazily_dense(
        len(left),
        numel,
        step_for(numel, left.device),
        lambda samples: pick(left, samples).mT @ pick(right, samples),
    )
