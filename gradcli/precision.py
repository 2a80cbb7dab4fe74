"""What can be asked of each floating-point type."""

import torch
from torch import Tensor

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-2}


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference that two orderings of one computation stay within."""
    return _TOLERANCES.get(dtype, 1e-1)


def coarser(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """The type with the larger rounding error."""
    return first if tolerance(first) >= tolerance(second) else second


def working(dtype: torch.dtype) -> torch.dtype:
    """The type that reductions run in: half precision is raised to float32."""
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    """A floating-point tensor in its working type; any other as it is."""
    return tensor.to(working(tensor.dtype)) if tensor.is_floating_point() else tensor


def squared_norms(rows: Tensor) -> Tensor:
    """The float64 squared norm of each `rows[i]`.

    Only the last axis is summed in the tensor's own type, since torch's float32 norm of millions
    of elements drifts.
    """
    norms = torch.linalg.vector_norm(rows, dim=-1).double().square_()
    return norms.reshape(len(rows), -1).sum(1)
