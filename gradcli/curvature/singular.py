"""The singular values of many flat matrices, as precisely as their rank needs."""

import torch
from torch import Tensor

from gradcli.engine.chunks import step_for

# A float32 Gram matrix resolves singular values down to this share of the largest.
_RESOLVED = 1e-2
# Up to this many columns, a Gram matrix costs little beside its eigenvalues, even in float64.
_SHORT = 128


def singular_values(matrices: Tensor, threshold: float) -> Tensor:
    """In float64, largest first. Those over `threshold` times the largest count towards the rank.

    For float32 they come from the Gram matrix, which is several times faster than an SVD. It is
    formed again in float64 where the rank hangs on small values, or its entries left the range.
    """
    if matrices.dtype == torch.float64:
        return torch.linalg.svdvals(matrices)
    wide = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.mT
    if wide.shape[2] <= _SHORT:
        return _from_gram(wide, torch.float64)
    values = _from_gram(wide, torch.float32)
    largest = values[:, 0]
    sound = (largest > 1e-12) & (largest < 1e15)
    if threshold < _RESOLVED:
        sound &= values[:, -1] > _RESOLVED * largest
    if not sound.all():
        values[~sound] = _from_gram(wide[~sound], torch.float64)
    return values


def _from_gram(wide: Tensor, dtype: torch.dtype) -> Tensor:
    gram = wide.new_zeros(*wide.shape[:2], wide.shape[1], dtype=torch.float64)
    for part in wide.split(min(1 << 14, max(1024, step_for(wide[..., 0].numel(), wide.device))), 2):
        part = part.to(dtype)
        gram += part @ part.mT
    gram[~gram.sum((1, 2)).isfinite()] = 0
    return torch.linalg.eigvalsh(gram).clamp_(min=0).sqrt_().flip(1)
