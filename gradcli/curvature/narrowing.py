"""Fewer columns for a Jacobian of which only the singular values are wanted.

Where the input goes into one linear layer and nowhere else, J = AW, with A the Jacobian in that
layer's output. With W = LQ and the rows of Q orthonormal, AL has the same singular values. L has no
more columns than rows, and is zero above its diagonal.
"""

import torch
from torch import Tensor

from gradcli.curvature.structure import consumers, operation
from gradcli.engine.backward import pulled_back
from gradcli.engine.chunks import spans
from gradcli.engine.graph import Edge, shape_of, walk
from gradcli.engine.rules.registry import saved
from gradcli.precision import tolerance

_RESHAPES = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze")
_LEAST_WIDTH, _BLOCKS = 32, 4


class Narrowing:
    """For Jacobians with `rows` rows in all, which must repay the factorisation."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._matrix: Tensor | None = None
        self._factor = torch.empty(0, device="cpu")

    def first_layer(self, output: Tensor, tap: Tensor) -> Edge | None:
        """The output of the layer that takes `tap`, a zero added to the input, if it will do."""
        takers = consumers(walk(output.grad_fn))
        node = next((n for n in takers if getattr(n, "variable", None) is tap), None)
        path = []
        while len(takers.get(node, ())) == 1:
            node, slot = takers[node][0]
            path.append(node)
            if len(path) > 1 and operation(node) not in _RESHAPES:
                break
        if len(path) < 2 or (operation(node), slot) not in (("Mm", 0), ("Addmm", 1)):
            return None
        matrix = saved(node, "mat2")
        fits = shape_of((node, 0))[0] == len(tap) and tap[0].numel() == len(matrix)
        exact = matrix.dtype in (torch.float32, torch.float64) and matrix.layout == torch.strided
        if not (fits and exact and _LEAST_WIDTH <= min(matrix.shape) <= self._rows / 16):
            return None
        matrix = matrix * (saved(node, "alpha") if slot else 1)
        if self._matrix is None:
            self._matrix = matrix
            if _only_multiplies((node, 0), tap, matrix):
                self._factor = torch.linalg.qr(matrix, mode="r").R.T
        # A matrix that changes would have to be factorised for every batch.
        return (node, 0) if self._factor.numel() and matrix.equal(self._matrix) else None

    def columns(self, grad: Tensor) -> Tensor:
        """The rows of AL, from those of A."""
        width = self._factor.shape[1]
        blocks = spans(width, -(-width // _BLOCKS))
        parts = [grad[:, s.start :] @ self._factor[s.start :, s.start : s.stop] for s in blocks]
        return torch.cat(parts, 1)


def _only_multiplies(layer: Edge, tap: Tensor, matrix: Tensor) -> bool:
    """Whether the pass from `layer` to `tap` is as the graph says. It does not show hooks."""
    generator = torch.Generator(tap.device).manual_seed(0)
    # Large, so that a hook which clips would show.
    seed = matrix.new_empty(shape_of(layer)).normal_(0, 1e6, generator=generator)
    (grad,) = pulled_back([layer], [seed], [tap])
    expected = seed[:8] @ matrix.T
    if grad is None:
        return False
    error = grad[:8].reshape(expected.shape) - expected
    return bool(error.double().norm() < tolerance(matrix.dtype) * expected.double().norm())
