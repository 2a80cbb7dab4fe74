"""A model's gradients as one vector: flattening, normalising by bucket, and putting them back."""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from gradcli.arguments import require_choice, require_count
from gradcli.errors import InputError, suggestion
from gradcli.precision import widened

Norm = Literal["l2", "max"]


class Normalized(NamedTuple):
    """`values` has the vector's shape. `scales` has one entry per bucket on its last axis."""

    values: Tensor
    scales: Tensor


def flatten_gradients(model: nn.Module) -> Tensor:
    """A new vector of the trainable parameters' `.grad`, in `named_parameters()` order.

    Each is in row-major order whatever its memory layout. An absent gradient counts as zeros, a
    sparse one is made dense, and a complex one becomes pairs of real numbers.
    """
    parameters = _trainable(model).values()
    device = next(iter(parameters)).device
    grads = (p.new_zeros(p.shape) if p.grad is None else p.grad.detach() for p in parameters)
    return torch.cat([_real(grad.to_dense()).flatten().to(device) for grad in grads])


def unflatten_gradients(model: nn.Module, vector: Tensor) -> dict[str, Tensor]:
    """The inverse of `flatten_gradients`: by name, a tensor shaped like each trainable parameter.

    The tensors are views of a contiguous `vector`, except for complex parameters.
    """
    parameters = _trainable(model)
    sizes = [p.numel() * (2 if p.is_complex() else 1) for p in parameters.values()]
    if vector.shape != (sum(sizes),):
        raise InputError(
            f"gradients: got shape {tuple(vector.shape)}, but the model has {sum(sizes):,} "
            "trainable numbers. Give a vector like that of flatten_gradients."
        )
    return {
        name: (torch.complex(part[::2], part[1::2]) if p.is_complex() else part).reshape(p.shape)
        for (name, p), part in zip(parameters.items(), vector.split(sizes))
    }


def assign_gradients(
    model: nn.Module,
    gradients: Tensor | Mapping[str, Tensor | None],
    *,
    accumulate: bool = False,
    transform: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """Copy gradients into `.grad`, dense and in each parameter's device, dtype and memory layout.

    Nothing is changed unless all of them fit.

    Args:
        model: The model whose trainable parameters receive them.
        gradients: A vector like that of `flatten_gradients`, or tensors by parameter name. A
            parameter that is not named, or has None, keeps its `.grad`.
        accumulate: Add to the present `.grad` instead of replacing it.
        transform: Applied first, such as a quantizer: to the vector, or to each named tensor.
    """
    parameters, transform = _trainable(model), transform or (lambda tensor: tensor)
    if isinstance(gradients, Mapping):
        given = {n: transform(g.detach().to_dense()) for n, g in gradients.items() if g is not None}
    else:
        given = unflatten_gradients(model, transform(gradients.detach()))
    for name, grad in given.items():
        if name not in parameters:
            raise InputError(
                f"gradients: {name!r} is no trainable parameter. {suggestion(name, parameters)}"
            )
        if grad.shape != parameters[name].shape:
            raise InputError(
                f"gradients: {name} has shape {tuple(grad.shape)}. "
                f"Give the parameter's shape, {tuple(parameters[name].shape)}."
            )
    for name, grad in given.items():
        parameter = parameters[name]
        new = torch.empty_like(parameter).copy_(grad.detach())
        if accumulate and parameter.grad is not None:
            new += parameter.grad.detach()
        parameter.grad = new


def normalize_buckets(vector: Tensor, bucket_size: int = 1024, norm: Norm = "l2") -> Normalized:
    """Divide each run of `bucket_size` entries along the last axis by its `l2` or `max` norm.

    A short last bucket is scaled by itself, and a zero bucket stays zero with a scale of 0. Half
    precision is raised to float32.
    """
    require_count("bucket_size", bucket_size)
    require_choice("norm", norm, ("l2", "max"))
    if not (vector.is_floating_point() and vector.ndim and vector.shape[-1]):
        raise InputError(
            f"vector: got {vector.dtype} of shape {tuple(vector.shape)}. "
            "Give floating-point numbers along a last axis."
        )
    blocks = [scaled(block, norm) for block in cut(widened(vector.to_dense()), bucket_size)]
    return Normalized(
        torch.cat([block.values.flatten(-2) for block in blocks], -1),
        torch.cat([block.scales for block in blocks], -1),
    )


def cut(vectors: Tensor, size: int, most: int | None = None) -> Iterator[Tensor]:
    """The last axis in order, as views of (..., buckets, length) with at most `most` buckets.

    A short last bucket comes by itself.
    """
    whole = vectors.shape[-1] // size
    if whole:
        yield from (
            vectors[..., : whole * size].unflatten(-1, (whole, size)).split(most or whole, -2)
        )
    if vectors.shape[-1] % size:
        yield vectors[..., None, whole * size :]


def scaled(buckets: Tensor, norm: Norm) -> Normalized:
    """Each bucket along the last axis over its norm. No square can leave the type's range."""
    scales = torch.maximum(buckets.amax(-1), -buckets.amin(-1)).abs()
    values = buckets / scales.where(scales != 0, 1)[..., None]
    if norm == "max":
        return Normalized(values, scales)
    lengths = values.square().sum(-1).clamp(min=1).sqrt()  # under 1 only for a zero bucket
    return Normalized(values / lengths[..., None], scales * lengths)


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not parameters:
        raise InputError("model: it has no trainable parameters. Set requires_grad on some.")
    return parameters


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
