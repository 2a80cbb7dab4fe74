"""The path for an operation without a rule: its own backward, run on one sample's rows at a time.

The node is called as it stands in the graph. Running the operation again would draw new dropout.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gradcli.engine.chunks import Picks, step_for
from gradcli.engine.forms import Form, lazily_dense
from gradcli.engine.graph import Site, Use, shape_of
from gradcli.engine.ownership import Owners
from gradcli.precision import widened


def generic(site: Site, use: Use, outputs: Mapping[int, tuple[Tensor, Owners]]) -> Form:
    """The weight's gradients, given the gradient and owners of each output that has any."""
    shape = shape_of(use.edge)
    grad, owners = next(iter(outputs.values()))
    places = range(len(site.node._input_metadata))

    def one(sample: int) -> Tensor:
        grads = [_own(*outputs[place], sample) if place in outputs else None for place in places]
        with torch.no_grad():
            results = site.node(*grads)
        result = results if isinstance(results, Tensor) else results[use.slot]
        return widened(result.to_dense()).sum_to_size(shape)

    def make(samples: Picks) -> Tensor:
        return torch.stack([one(sample) for sample in samples])

    numel = math.prod(shape)
    return lazily_dense(owners.count, numel, step_for(numel, grad.device), make)


def _own(grad: Tensor, owners: Owners, sample: int) -> Tensor:
    """`grad` with the rows of all other samples set to zero."""
    if owners.axis is None:
        return grad
    others = owners.rows(grad.device) != sample
    return grad.masked_fill(others.view(-1, *[1] * (grad.ndim - owners.axis - 1)), 0)
