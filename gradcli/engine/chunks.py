"""Cutting work into chunks whose temporary tensors suit the device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Picks = Sequence[int]

BUDGETS = {"cache": 1 << 19, "host": 1 << 22, "cuda": 1 << 26}
"""The most elements in one temporary tensor."""


def step_for(elements: int, device: torch.device, cached: bool = False) -> int:
    """How many things of `elements` elements to make at a time, optionally within the CPU cache."""
    budget = BUDGETS["cuda" if device.type == "cuda" else "cache" if cached else "host"]
    step = budget // max(1, elements)
    return max(1, step - step % 2)  # an even number shares out better among threads


def spans(count: int, step: int) -> Iterator[range]:
    """Consecutive ranges of at most `step` that cover `range(count)`."""
    return (range(start, min(start + step, count)) for start in range(0, count, step))


def pick(tensor: Tensor, samples: Picks) -> Tensor:
    """The rows of the given samples; a view where they are consecutive."""
    if isinstance(samples, range):
        return tensor[samples.start : samples.stop]
    return tensor[torch.tensor(samples, dtype=torch.long, device=tensor.device)]
