"""Keeping images channels-last from one convolution to the next, unseen by the model.

On a CPU that spares two conversions per convolution and pass. Only calls that are indifferent to
the layout get such a tensor, and any other gets a contiguous copy. A copy differs from the original
only if one of the two is written to, and then the pass is done again in the usual layout.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_INDIFFERENT = {
    *("add", "sub", "mul", "div", "cat", "concat", "mean", "pad", "clamp", "clone"),
    *("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "tanh", "sigmoid"),
    *("hardtanh", "hardswish", "hardsigmoid", "radd", "iadd", "rmul", "imul"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"),
}
# Random masks follow the order in memory, and so does the rounding of batch statistics.
_INDIFFERENT_IN_EVAL = {"batch_norm", "dropout", "dropout2d"}
# The channels in the widest vector register.
_BLOCK = 16
_QUERIES = {"size", "dim", "len", "numel", "is_floating_point", "get"}


def is_channels_last(tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_contiguous())
        and tensor.is_contiguous(memory_format=torch.channels_last)
    )


def is_mainstream(*args: Any, **kwargs: Any) -> bool:
    """Whether `conv2d`'s arguments are like those of the usual image models.

    oneDNN's channels-last kernels have faults elsewhere: with a strided 1 × 1 kernel on a few
    channels, the weight's gradient is wrong or the heap is overwritten.
    """
    given = dict(zip(("input", "weight", "bias", "stride", "padding", "dilation", "groups"), args))
    given |= kwargs
    if not args or args[0].ndim != 4 or args[0].is_complex() or given["weight"].ndim != 4:
        return False
    outputs, inputs, height, width = given["weight"].shape
    stride, dilation = (set(np.ravel(given.get(key, 1))) for key in ("stride", "dilation"))
    if height != width or len(stride) > 1 or dilation != {1} or outputs < _BLOCK:
        return False
    if given.get("groups", 1) > 1:
        return inputs == 1 and given["groups"] == outputs and height > 1
    if max(stride) > height:
        return inputs % _BLOCK == 0
    return inputs >= _BLOCK or (inputs <= 4 and height > 1)


class ChannelsLast:
    """Converts the arguments of one forward pass's calls.

    Attributes:
        produced: The bytes of the convolutions' outputs.
    """

    def __init__(self) -> None:
        self.produced = 0
        self._copies: list[tuple[Tensor, int, Tensor]] = []
        self._sound = True

    def call(self, name: str, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        """`func(*args, **kwargs)`, whose tensor arguments are `inputs`."""
        if name == "conv2d" and is_mainstream(*args, **kwargs):
            self.produced += 1  # first, since the conversion can fail, as under vmap
            images = args[0].contiguous(memory_format=torch.channels_last)
            result = func(images, *args[1:], **kwargs)
            self.produced += result.nbytes
            return result
        if self.produced and name in ("register_hook", "detach_", "requires_grad_"):
            self._sound = False  # these tell a copy from its original without writing to either
        if not (self.produced and any(map(is_channels_last, inputs))):
            return func(*args, **kwargs)
        name = name.strip("_")
        if name in _INDIFFERENT or (name in _INDIFFERENT_IN_EVAL and not kwargs.get("training", 1)):
            return func(*args, **kwargs)
        if name not in _QUERIES:
            args, kwargs = tree_map_only(is_channels_last, self._copy, (args, kwargs))
        result = func(*args, **kwargs)
        # Such as `.data`, which is written to unseen, or a hook that would hang on the copy.
        if isinstance(result, Tensor) == (name in _QUERIES):
            self._sound = False
        return result

    def _copy(self, tensor: Tensor) -> Tensor:
        self._sound &= not torch.is_inference_mode_enabled()  # under which writes are not counted
        self._copies.append((tensor, tensor._version if self._sound else 0, tensor.contiguous()))
        return self._copies[-1][2]

    def holds(self) -> bool:
        """Whether the finished pass was the model's own, and converted little enough to gain."""
        copies, self._copies = self._copies, []
        return (
            self._sound
            and 3 * sum(copy.nbytes for _, _, copy in copies) <= self.produced
            and all(
                (tensor._version, copy._version) == (version, 0) and torch.equal(tensor, copy)
                for tensor, version, copy in copies
            )
        )
