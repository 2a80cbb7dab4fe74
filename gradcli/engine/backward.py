"""Backward passes between any two places in a graph, singly or several at a time."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradcli.engine.chunks import spans
from gradcli.engine.graph import Edge

Place = Tensor | Edge


def pulled_back(
    outputs: Sequence[Place],
    seeds: Sequence[Tensor] | None,
    inputs: Sequence[Place],
    differentiable: bool = False,
) -> Sequence[Tensor | None]:
    """The gradients at `inputs`, None where unreached. The graph is kept for further passes.

    Only the nodes between the two are run. A scalar needs no `seeds`, which is worth using: torch
    imports sympy to check their shapes.
    """
    live = [i for i, place in enumerate(outputs) if isinstance(place, tuple) or place.requires_grad]
    if not live or not inputs:
        return [None] * len(inputs)
    return torch.autograd.grad(
        [_place(outputs[i]) for i in live],  # type: ignore[arg-type]
        [_place(place) for place in inputs],  # type: ignore[arg-type]
        None if seeds is None else [seeds[i] for i in live],
        retain_graph=True,
        create_graph=differentiable,
        allow_unused=True,
    )


def _place(place: Place) -> Tensor | GradientEdge:
    return GradientEdge(*place) if isinstance(place, tuple) else place


def unit_columns(like: Tensor, step: int) -> Iterator[tuple[slice, Tensor]]:
    """For `step` columns at a time, a stack of matrices like `like` that are 1 in one of them."""
    for span in spans(like.shape[1], step):
        units, block = like.new_zeros(len(span), *like.shape), slice(span.start, span.stop)
        units[..., block].diagonal(dim1=0, dim2=2).fill_(1)
        yield block, units


def batched(function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    """`function` of each of `stack`; in one vectorised call where torch can."""
    if len(stack) == 1:
        return function(stack[0])[None]
    try:
        with warnings.catch_warnings(action="ignore"):  # of operations that vmap loops over
            return torch.vmap(function)(stack)
    except RuntimeError:
        return torch.stack([function(each) for each in stack])
