"""The sum check: Σ wᵢgᵢ from the rules against autograd's own, for unequal weights wᵢ."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradcli.engine.forms import Form, Lazy, Outer, Tied
from gradcli.engine.loop import each_sample, plain_gradients
from gradcli.engine.pieces import Piece
from gradcli.engine.session import Run, Session
from gradcli.precision import squared_norms, tolerance, widened, working

Weighted = tuple[Tensor, dict[str, Tensor]]
"""Weights wᵢ, and autograd's flat gradient of Σ wᵢℓᵢ for each parameter that it reaches."""

# Wide matrices are compared by their products with this many random vectors.
_SKETCH = 8
_MOST_DRIFT = 1e-2


def disagreeing(
    session: Session,
    run: Run,
    pieces: Mapping[str, list[Piece]],
    site_grads: Mapping[str, Sequence[Tensor]],
    alone: bool,
    known: Weighted | None,
) -> set[str] | None:
    """The parameters among `pieces` that fail the check; None if a NaN leaves it undecided.

    With `alone`, the reference comes from each sample alone. That also catches a custom backward
    which depends on the batch, at a wider tolerance since the forward passes round differently.
    Otherwise it is the `known` one, if an earlier pass has left one.
    """
    steps = torch.arange(len(run.group), device=session.device, dtype=torch.float64)
    # Powers of two round alike, even where a gradient is nothing but rounding error.
    weights = torch.exp2(steps % 3) * (1 - 2 * (steps % 2))
    allowed = tolerance(run.watch.precision)
    if alone:
        allowed = max(allowed, min(30 * allowed, 0.1))
        reference: dict[str, Tensor] = {}
        samples = each_sample(session, run, range(len(weights)), pieces, in_batch=False)
        for weight, grads in zip(weights, samples):
            for name, grad in grads.items():
                reference[name] = grad * weight + reference.get(name, 0)
    elif known is not None:
        weights, reference = known
    else:
        parameters = {name: session.parameters[name] for name in pieces}
        reference = plain_gradients((run.losses * weights).sum(), parameters, retain=True)

    sizes = torch.stack(
        [_size_and_error(reference.pop(name, None), pieces[name], weights) for name in pieces]
    )
    if not sizes[:, 0].isfinite().all():
        return None
    return {
        name
        for name, (size, error) in zip(pieces, sizes.tolist())
        if not error
        <= (allowed + _drift(session.parameters[name], site_grads.get(name, ()))) * size
        and not error <= allowed * _terms(pieces[name], site_grads.get(name, ()))
    }


def _drift(parameter: Tensor, site_grads: Sequence[Tensor]) -> float:
    """The error of autograd itself, whose kernels add up a bias's gradient one term at a time."""
    terms = sum(grad.numel() for grad in site_grads) / parameter.numel()
    return min(_MOST_DRIFT, terms * torch.finfo(working(parameter.dtype)).eps / 8)


def _norm(tensor: Tensor) -> Tensor:
    """A norm that neither drifts on a large float32 tensor nor underflows on a small one."""
    norm = squared_norms(tensor.reshape(1, -1, tensor.shape[-1]))[0].sqrt()
    return norm if 1e-12 < norm < 1e15 else torch.linalg.vector_norm(tensor, dtype=torch.float64)


def _size_and_error(reference: Tensor | None, pieces: list[Piece], weights: Tensor) -> Tensor:
    size, error = weights.new_zeros(2)
    covered = 0
    for piece in pieces:
        difference, mixer = _sketched(piece.form, weights)
        if reference is not None:
            own = piece.of(reference)
            own = own if mixer is None else own.view(len(difference), -1).to(mixer) @ mixer
            size = size.hypot(_norm(own))
            error = error.hypot(_uncovered(reference[covered : piece.start]))
            difference -= own
        error, covered = error.hypot(_norm(difference)), piece.stop
    if reference is not None:
        error = error.hypot(_uncovered(reference[covered:]))
    return torch.stack([size, error])


def _sketched(form: Form, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    """Σ wᵢgᵢ; or, where that is dear, its product with a random matrix that keeps its norm.

    Any error survives the product (Freivalds' check), which costs a small part of the sum itself.
    """
    if isinstance(form, Lazy) and form.count <= form.step:
        held = form.make(form.samples)
        form = held if held.shape == form.shape else form
    outer = form.outer if isinstance(form, Tied) else form
    if not isinstance(outer, Outer) or outer.shape[1] < 16 * _SKETCH:
        return form.weighted(weights), None
    generator = torch.Generator(weights.device).manual_seed(0)
    mixer = outer.right.new_empty(outer.shape[1], _SKETCH).normal_(
        0, _SKETCH**-0.5, generator=generator
    )
    total = Outer(outer.left, outer.right @ mixer).weighted(weights)
    if isinstance(form, Tied):
        total = replace(form.indexed, values=form.indexed.values @ mixer).added_to(total, weights)
    return total, mixer


def _uncovered(reference: Tensor) -> Tensor:
    return torch.linalg.vector_norm(reference, dtype=torch.float64)


def _terms(pieces: list[Piece], site_grads: Sequence[Tensor]) -> float:
    """The size of what was summed. A key bias has true gradient zero, yet rounding error."""
    samples = sum(float(piece.form.squares()[1].sqrt().sum()) for piece in pieces)
    rows = sum(float(widened(torch.atleast_1d(grad)).norm(dim=-1).sum()) for grad in site_grads)
    return samples + 0.1 * rows
