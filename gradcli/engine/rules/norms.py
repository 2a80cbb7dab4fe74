"""Norm layers: y = x̂ · weight + bias, so the weight's gradient sums x̂ · G and the bias's sums G."""

import torch
from torch import Tensor

from gradcli.engine.forms import Dense, Form
from gradcli.engine.rules.elementwise import summed
from gradcli.engine.rules.registry import Call, rule
from gradcli.precision import widened


def _standardized(inputs: Tensor, mean: Tensor, inverse_deviation: Tensor) -> Tensor:
    return (widened(inputs) - mean).mul_(inverse_deviation)


def _per_channel(call: Call) -> tuple[int, ...]:
    return -1, *[1] * (call.grad.ndim - 2)


@rule("NativeLayerNormBackward0")
def layer_norm(call: Call) -> Form | None:
    if call.slot == 0:
        return None
    term = call.grad
    if call.slot == 1:
        term = _standardized(*map(call.saved, ("input", "result1", "result2"))).mul_(term)
    return summed(call, term, call.shape)


@rule("NativeGroupNormBackward0")
def group_norm(call: Call) -> Form | None:
    if call.slot == 0:
        return None
    term = call.grad
    if call.slot == 1:
        mean, inverse = call.saved("result1")[..., None], call.saved("result2")[..., None]
        groups = call.saved("input").reshape(*mean.shape[:2], -1)
        term = _standardized(groups, mean, inverse).reshape(term.shape).mul_(term)
    return summed(call, term, (*call.shape, *_per_channel(call)[1:]))


@rule("NativeBatchNormBackward0", "CudnnBatchNormBackward0")
def batch_norm(call: Call) -> Form | None:
    if call.slot == 0:
        return None
    term, shape = call.grad, _per_channel(call)
    if call.slot == 1:
        inputs = call.saved("input")
        if call.saved("training"):
            mean, inverse = call.saved("result1"), call.saved("result2")
        else:
            eps = call.saved("eps" if hasattr(call.node, "_saved_eps") else "epsilon")
            mean = call.saved("running_mean")
            inverse = (widened(call.saved("running_var")) + eps).rsqrt()
        if call.separates(0) and term.ndim > 2:
            return Dense.of(_channel_sums(call.split(term), call.split(inputs), mean, inverse))
        term = _standardized(inputs, mean.view(shape), inverse.view(shape)).mul_(term)
    return summed(call, term, (*call.shape, *shape[1:]))


def _channel_sums(grad: Tensor, inputs: Tensor, mean: Tensor, inverse: Tensor) -> Tensor:
    """Σ x̂ · G by sample and channel, in one pass: torch's own kernel, with samples as channels."""
    count = len(grad)
    if inputs.stride(2) == 1 and inputs.shape[2] > 1:  # channels-last
        grad, inputs = (side.movedim(2, -1).flatten(1, -2) for side in (grad, inputs))
        return (inputs - mean).mul_(grad).sum(1) * inverse
    grad, inputs = (side.transpose(0, 1).flatten(1, 2).flatten(2) for side in (grad, inputs))
    mean, inverse = (widened(statistic).repeat(count) for statistic in (mean, inverse))
    wanted = [False, True, False]
    backward = torch.ops.aten.native_batch_norm_backward
    sums = backward(grad, inputs, torch.ones_like(mean), None, None, mean, inverse, True, 0, wanted)
    return sums[1].view(count, -1)
