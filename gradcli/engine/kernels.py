"""Faster CPU kernels for a few operations, put in below autograd so that the graph is unchanged.

Each does the same sums as torch's own, or returns None to leave the call to it. They are switched
on only while one chosen node or call runs, since every operation that they see costs a Python call.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradcli.engine.channels import is_channels_last
from gradcli.engine.chunks import BUDGETS, spans, step_for
from gradcli.engine.graph import Node, kind, shape_of
from gradcli.patches import Axis, windows

aten = torch.ops.aten

LEAST = 1 << 16
"""The fewest elements in a result that is worth a Python call."""
WIDE = 1 << 12
"""The most columns of a product that are computed at once."""


class _Swap(TorchDispatchMode):
    """Offers each call of one operation to `kernel`."""

    def __init__(self, operation: Any, kernel: Callable[..., Any]) -> None:
        super().__init__()
        self._operation, self._kernel = operation, kernel

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, and that takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        offered = func is self._operation and not types and all(map(_is_ordinary, args[:3]))
        result = self._kernel(*args, **kwargs) if offered else None
        return func(*args, **kwargs) if result is None else result

    def during(self, node: Node) -> None:
        """Be on while the node runs. If it raises, autograd puts the thread's modes back."""

        def switch_off(*_: object) -> None:
            torch._C._pop_torch_dispatch_stack(None)

        node.register_prehook(lambda _: torch._C._push_on_torch_dispatch_stack(self))
        node.register_hook(switch_off)


def _is_ordinary(tensor: Tensor | None) -> bool:
    if tensor is None:
        return True
    exact = tensor.dtype in (torch.float32, torch.float64)
    return exact and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _gradient_for(inputs: Tensor) -> Tensor:
    """Laid out as by torch's own kernels, on which a custom backward may rely."""
    return torch.empty_like(inputs) if is_channels_last(inputs) else inputs.new_empty(inputs.shape)


def _by_columns(left: Tensor, right: Tensor) -> Tensor:
    """For an output as wide as a vocabulary, MKL takes half as long again as for its parts."""
    result = left.new_empty(len(left), right.shape[1])
    for span in spans(right.shape[1], WIDE):
        result[:, span.start : span.stop] = left @ right[:, span.start : span.stop]
    return result


def linear(func: Callable[..., Any], input: Tensor, weight: Tensor, *rest: Any, **kw: Any) -> Any:
    """A rewrite of `F.linear`."""
    if weight.ndim != 2 or len(weight) < 4 * WIDE:
        return func(input, weight, *rest, **kw)
    with _Swap(aten.mm.default, _by_columns):
        return func(input, weight, *rest, **kw)


def live_rows(grads: Tensor, other: Tensor) -> Tensor | None:
    """The rows of (samples, rows, columns) that are not zero in every sample, if few enough.

    None also if the `other` factor is not finite, since zero times that is not zero; and on a GPU,
    which would have to be waited for.
    """
    most = 0.75 * grads.shape[1]
    if not grads.is_cpu or grads[..., :8].abs().amax((0, 2)).count_nonzero() > most:
        return None
    (rows,) = ((grads.amax(2) != 0) | (grads.amin(2) != 0)).any(0).nonzero(as_tuple=True)
    return rows if 0 < len(rows) <= most and other.sum().isfinite() else None


def _by_live_rows(grad: Tensor, matrix: Tensor) -> Tensor | None:
    """Rows that the loss ignores, such as all but a class token's, need no product."""
    rows = live_rows(grad[None], matrix)
    if rows is None:
        return None
    return grad.new_zeros(len(grad), matrix.shape[1]).index_copy_(0, rows, grad[rows] @ matrix)


def _frozen_batch_norm(
    grad: Tensor, inputs: Tensor, weight: Tensor | None, mean: Tensor, variance: Tensor, *rest: Any
) -> tuple[Tensor, None, None] | None:
    """torch's kernel also takes the sums for the weight and bias when nobody wants them."""
    *_, training, eps, wanted = rest
    if training or any(wanted[1:]) or variance.dtype != grad.dtype:
        return None
    scale = (variance + eps).rsqrt_() * (1 if weight is None else weight)
    scale = scale.view(-1, *[1] * (grad.ndim - 2))
    return torch.mul(grad, scale, out=_gradient_for(inputs)), None, None


def _into_few_channels(
    grad: Tensor, inputs: Tensor, weight: Tensor, _: object, *rest: Any
) -> tuple[Tensor, None, None] | None:
    """An image's gradient from its patches'. oneDNN's kernel fills 3 lanes of a vector's 8."""
    stride, padding, dilation, transposed, _, groups, wanted = rest
    if transposed or groups > 1 or any(wanted[1:]) or set(dilation) != {1}:
        return None
    if weight[0].numel() * grad[0, 0].numel() > BUDGETS["host"]:  # one sample's patches
        return None
    stride, padding = ((list(each) * grad.ndim)[: grad.ndim - 2] for each in (stride, padding))
    axes = [Axis(*each, 1) for each in zip(grad.shape[2:], weight.shape[2:], stride)]
    space = [size + 2 * pad for size, pad in zip(inputs.shape[2:], padding)]
    padded = grad.new_zeros(*inputs.shape[:2], 1, *space)
    # The windows overlap, but not among as many consecutive taps as the stride.
    runs = [[slice(s.start, s.stop) for s in spans(axis.taps, axis.stride)] for axis in axes]
    seen = windows(padded, axes)
    step = step_for(seen[0].numel(), grad.device)
    for total, own in zip(seen.split(step), grad.flatten(2).split(step)):
        parts = torch.bmm(weight.flatten(1).T.expand(len(own), -1, -1), own).view(total.shape)
        for taps in product(*runs):
            total[:, :, *taps].add_(parts[:, :, *taps])
    inner = (slice(pad, size - pad) for size, pad in zip(space, padding))
    return _gradient_for(inputs).copy_(padded[:, :, 0][:, :, *inner]), None, None


class _KeptSlope:
    """From a node's third backward pass on, GELU's derivative is kept instead of computed."""

    def __init__(self) -> None:
        self._passes = 0
        self._kept: tuple[Tensor, Tensor] | None = None

    def __call__(self, grad: Tensor, inputs: Tensor, **options: Any) -> Tensor | None:
        self._passes += 1
        if self._passes < 3:
            return None
        if self._kept is None or not inputs.is_set_to(self._kept[0]):  # vmap adds axes
            self._kept = inputs, aten.gelu_backward(torch.ones_like(inputs), inputs, **options)
        return grad * self._kept[1]


def _swap_for(node: Node, shape: Sequence[int], count: int) -> _Swap | None:
    match kind(node):
        case "MmBackward0" | "AddmmBackward0" if shape[0] > count:
            return _Swap(aten.mm.default, _by_live_rows)
        case "NativeBatchNormBackward0":
            return _Swap(aten.native_batch_norm_backward.default, _frozen_batch_norm)
        case "ConvolutionBackward0" if (source := node.next_functions[0])[0] is not None:
            narrow = shape_of(source)[1] <= min(4, shape[1] / 8)
            return _Swap(aten.convolution_backward.default, _into_few_channels) if narrow else None
        case "GeluBackward0":
            return _Swap(aten.gelu_backward.default, _KeptSlope())
    return None


_KINDS = ("Mm", "Addmm", "NativeBatchNorm", "Convolution", "Gelu")


def hasten(nodes: Iterable[Node], count: int) -> None:
    """Have every later backward pass over a batch of `count` use these kernels."""
    for node in nodes:
        if kind(node).startswith(_KINDS) and not node._input_metadata[0].is_nested_tensor:
            shape = shape_of((node, 0))
            if math.prod(shape) >= LEAST and (swap := _swap_for(node, shape, count)):
                swap.during(node)
