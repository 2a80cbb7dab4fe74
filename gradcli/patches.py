"""The patches that a convolution's kernel sees, as the rows of a matrix."""

import math
from typing import NamedTuple

from torch import Tensor


class Axis(NamedTuple):
    """How the kernel moves along one spatial axis, and at how many points it stops."""

    points: int
    taps: int
    stride: int
    dilation: int


def windows(padded: Tensor, axes: list[Axis]) -> Tensor:
    """A view (samples, channels, *taps, images, *points) of (samples, channels, images, *space)."""
    sample, channel, image, *steps = padded.stride()
    taps = [(axis.taps, axis.dilation * step) for axis, step in zip(axes, steps)]
    points = [(axis.points, axis.stride * step) for axis, step in zip(axes, steps)]
    sizes = padded.shape
    shape, strides = zip((sizes[0], sample), (sizes[1], channel), *taps, (sizes[2], image), *points)
    return padded.as_strided(shape, strides)


def patches(padded: Tensor, axes: list[Axis]) -> Tensor:
    """(samples, rows, channels · taps) from (samples, channels, images, *space).

    One copy of a strided view, which is several times faster than `F.unfold`.
    """
    seen = windows(padded, axes)
    return seen.reshape(len(seen), math.prod(seen.shape[1 : 2 + len(axes)]), -1).mT
