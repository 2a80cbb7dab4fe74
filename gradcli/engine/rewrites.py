"""Fused calls, written out in operations that autograd records one by one."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradcli.engine import kernels

Rewrite = Callable[..., Any]
"""Takes the original function and then its arguments."""


def _unfused(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A recurrent layer as matrix products. cuDNN's also refuses a backward pass in eval mode."""
    before = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
    torch.backends.cudnn.enabled = torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        return func(*args, **kwargs)
    finally:
        torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled = before


def _grouped_product(
    func: Callable[..., Any], rows: Tensor, weights: Tensor, offs: Tensor | None = None, **rest: Any
) -> Tensor:
    """One product per expert, on the rows routed to it. The fused kernel has no float64."""
    if (
        offs is None
        or (rows.ndim, weights.ndim) != (2, 3)
        or any(v is not None for v in rest.values())
    ):
        return func(rows, weights, offs, **rest)
    ends = [0, *offs.tolist(), len(rows)]
    *routed, unrouted = rows.split([stop - start for start, stop in pairwise(ends)])
    products = [part @ weight for part, weight in zip(routed, weights.unbind())]
    return torch.cat([*products, rows.new_zeros(len(unrouted), weights.shape[2])])


def _rms_norm(
    func: Callable[..., Any],
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    if weight is None or not input.is_cuda:
        return func(input, normalized_shape, weight, eps)
    return (func(input, normalized_shape, None, eps) * weight).to(input.dtype)


def _embedding_bag(
    func: Callable[..., Any], input: Tensor, weight: Tensor, **options: Any
) -> Tensor:
    """A lookup and then a sum or mean per bag. `F.embedding_bag` passes every option by name."""
    if options["mode"] == "max" or options["scale_grad_by_freq"] or input.is_nested:
        return func(input, weight, **options)
    rows = F.embedding(input, weight, None, options["max_norm"], options["norm_type"])
    padding = options["padding_idx"]
    counted = input != (-1 if padding is None else padding % len(weight))
    if options["per_sample_weights"] is not None:
        rows = rows * options["per_sample_weights"][..., None]
    rows = rows.masked_fill(~counted[..., None], 0)
    if input.ndim == 2:
        sums, sizes = rows.sum(1), counted.sum(1)
    else:
        starts = options["offsets"].long()
        bags = len(starts) - bool(options["include_last_offset"])
        steps = torch.arange(len(input), device=input.device)
        bag = torch.searchsorted(starts, steps, right=True) - 1
        sums = rows.new_zeros(len(starts), rows.shape[1]).index_add(0, bag, rows)[:bags]
        sizes = starts.new_zeros(len(starts)).index_add(0, bag, counted.long())[:bags]
    return sums / sizes.clamp(min=1)[:, None] if options["mode"] == "mean" else sums


def _max_pool(func: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The same maxima, found channels-last, which on a CPU is several times faster."""
    if not (input.is_cpu and input.ndim == 4 and input.is_contiguous() and input.shape[1] >= 8):
        return func(input, *args, **kwargs)
    images = input.detach().contiguous(memory_format=torch.channels_last)
    places = F.max_pool2d_with_indices(images, *args, **kwargs)[1].contiguous()
    return input.flatten(2).gather(2, places.flatten(2)).view(places.shape)


NEEDED: dict[str, Rewrite] = {
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _unfused),
    **dict.fromkeys(("_grouped_mm", "grouped_mm_fallback"), _grouped_product),
}
"""By function name, the rewrites without which plain autograd can fail as well."""

FOR_SPEED: dict[Any, Rewrite] = {
    F.embedding_bag: _embedding_bag,
    F.linear: kernels.linear,
    F.max_pool2d: _max_pool,
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
}
"""By function, the rewrites that only save time, mostly by bringing a weight under a rule."""


class Plain(TorchFunctionMode):
    """Runs a model as it is, apart from the `NEEDED` rewrites."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rewrite = NEEDED.get(getattr(func, "__name__", ""))
        return rewrite(func, *args, **kwargs or {}) if rewrite else func(*args, **kwargs or {})
