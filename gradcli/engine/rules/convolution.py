"""Convolutions in one to three dimensions, plain and transposed, with every option.

Padding other than zeros, and `same` padding with an even kernel, is a separate, earlier node.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gradcli.engine.channels import is_channels_last, is_mainstream
from gradcli.engine.chunks import Picks, pick, step_for
from gradcli.engine.forms import Form, Lazy, Outer, gram_squares, lazily_dense
from gradcli.engine.rules.elementwise import summed
from gradcli.engine.rules.registry import Call, rule
from gradcli.patches import Axis, patches

# What copying or adding an element costs, in multiplications inside a matrix product.
_ADDITION = 32


@rule("ConvolutionBackward0")
def convolution(call: Call) -> Form | None:
    dims = call.grad.ndim - 2
    if call.slot == 2:
        return summed(call, call.grad, (*call.shape, *[1] * dims))
    if call.slot == 0 or not call.separates(0):
        return None
    inputs, grad = call.split(call.saved("input")), call.split(call.grad)
    stride, padding, dilation = (
        (list(call.saved(name)) * dims)[:dims] for name in ("stride", "padding", "dilation")
    )
    if call.saved("groups") > 1:
        return _grouped(call, inputs, grad, stride, padding, dilation)

    # A transposed convolution's weight gradient is a plain one's with the two sides exchanged.
    points, field = (inputs, grad) if call.saved("transposed") else (grad, inputs)
    axes = [Axis(*each) for each in zip(points.shape[3:], call.shape[2:], stride, dilation)]
    margins = [pad for pad in reversed(padding) for _ in range(2)]

    def factors(samples: Picks) -> tuple[Tensor, Tensor]:
        """The points as (samples, rows, channels), and the padded field with its channels first."""
        left, padded = pick(points, samples), pick(field, samples)
        padded = F.pad(padded, margins) if any(margins) else padded
        return left.transpose(1, 2).flatten(2).mT, padded.transpose(1, 2)

    def make(samples: Picks) -> Outer:
        left, padded = factors(samples)
        pointwise = width == call.shape[1]
        return Outer(left, patches(padded if pointwise else padded.contiguous(), axes))

    def shortcut(samples: Picks) -> Tensor:
        left, padded = factors(samples)
        return gram_squares(left @ left.mT, _patch_gram(padded, axes))

    height, width = call.shape[0], math.prod(call.shape[1:])
    rows = points[0].numel() // height
    pixels = field.shape[1] * math.prod(n + 2 * pad for n, pad in zip(field.shape[3:], padding))
    by_pixels = pixels**2 * (call.shape[1] + _ADDITION) + rows**2 * height
    by_patches = rows * min(height * width, rows * (height + width)) + rows * width * _ADDITION
    held = max(rows * width, pixels**2) if by_pixels < by_patches else rows * width
    step = step_for(held, grad.device)
    return Lazy(
        range(len(grad)), (height, width), step, make, shortcut if by_pixels < by_patches else None
    )


def _patch_gram(padded: Tensor, axes: list[Axis]) -> Tensor:
    """The inner products of all pairs of a sample's patches, without forming a patch.

    Each is a sum, over the kernel's taps, of inner products of two pixels; so it is the pixels'
    Gram matrix summed along its diagonals, one axis at a time.
    """
    pixels, grid = padded.flatten(2), padded.shape[2:]
    gram = (pixels.mT @ pixels).view(-1, *grid, *grid)
    for number, axis in enumerate(axes, 2):
        terms = []
        for start in range(0, axis.taps * axis.dilation, axis.dilation):
            index = [slice(None)] * gram.ndim
            stop = start + (axis.points - 1) * axis.stride + 1
            index[number] = index[number + len(grid)] = slice(start, stop, axis.stride)
            terms.append(gram[tuple(index)])
        gram = terms[0] + terms[1] if len(terms) > 1 else terms[0]
        for term in terms[2:]:
            gram += term
    return gram.flatten(1, len(grid)).flatten(2)


def _as_channels(images: Tensor, last: bool) -> Tensor:
    """(images, samples · channels, *space) from (samples, images, channels, *space)."""
    if last:
        return images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).movedim(3, 1)
    return images.transpose(0, 1).flatten(1, 2)


def _grouped(
    call: Call,
    inputs: Tensor,
    grad: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Form:
    """Treat the samples as further groups, for which torch's own kernel gives the gradient."""
    transposed, extra = call.saved("transposed"), call.saved("output_padding")
    groups, numel = call.saved("groups"), math.prod(call.shape)

    given = call.saved("input"), call.saved("weight"), None, stride, padding, dilation, groups
    last = is_channels_last(given[0]) and not transposed and is_mainstream(*given)

    def make(samples: Picks) -> Tensor:
        count = len(samples)
        x, g = (_as_channels(pick(side, samples), last) for side in (inputs, grad))
        weight = x.new_empty(count * call.shape[0], *call.shape[1:])
        options = stride, padding, dilation, transposed, extra, count * groups
        wanted = [False, True, False]
        result = torch.ops.aten.convolution_backward(g, x, weight, None, *options, wanted)[1]
        return result.reshape(count, call.shape[0], -1)

    return lazily_dense(len(grad), numel, step_for(numel, grad.device), make)
