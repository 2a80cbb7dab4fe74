"""Plain autograd, one sample at a time: the fallback for any model, and the judge of the rules."""

from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from gradcli.engine.chunks import Picks
from gradcli.engine.graph import is_opaque, kind, walk
from gradcli.engine.session import Run, Session
from gradcli.precision import widened


def plain_gradients(
    loss: Tensor, parameters: Mapping[str, Tensor], retain: bool = False
) -> dict[str, Tensor]:
    """The flat, dense, real gradient of each parameter that `loss` reaches."""
    if loss.grad_fn is None or not parameters:
        return {}
    nodes = walk(loss.grad_fn)
    if any(map(is_opaque, nodes)):
        # A custom function can run a backward pass of its own, whose results only reach `.grad`.
        leaves = [node.variable for node in nodes if kind(node) == "AccumulateGrad"]
        before = {leaf: leaf.grad for leaf in (*leaves, *parameters.values())}
        try:
            for leaf in before:
                leaf.grad = None
            loss.backward(retain_graph=retain)
            grads = [parameter.grad for parameter in parameters.values()]
        finally:
            for leaf, grad in before.items():
                leaf.grad = grad
    else:
        inputs = list(parameters.values())
        grads = list(torch.autograd.grad(loss, inputs, retain_graph=retain, allow_unused=True))
    return {name: flat_real(grad) for name, grad in zip(parameters, grads) if grad is not None}


def flat_real(grad: Tensor) -> Tensor:
    """A gradient as a flat, dense, real tensor in its working type."""
    grad = grad.to_dense() if grad.is_sparse else grad
    return widened(torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad).flatten()


def each_sample(
    session: Session, run: Run, samples: Picks, names: Collection[str], in_batch: bool
) -> Iterator[dict[str, Tensor]]:
    """The gradients of some of a run's samples: each alone, or else each inside its batch."""
    parameters = {name: session.parameters[name] for name in names}
    # A custom backward may use up what it saved, so such a graph is built anew for each sample.
    reusable = in_batch and not any(map(is_opaque, walk(run.losses.grad_fn)))
    for sample in samples:
        if in_batch:
            loss = (run if reusable else session.forward(run.group)).losses[sample]
        else:
            loss = session.forward(run.group.pick([sample]), watched=False).losses[0]
        yield plain_gradients(loss, parameters, retain=reusable)
