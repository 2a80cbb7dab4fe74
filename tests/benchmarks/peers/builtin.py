"""The peers that need nothing but torch: plain autograd and `torch.func`.

A peer is a function of a case that gives `step(tally, batch)`, which adds a batch to a tally.
"""

from functools import partial

import torch
from torch.func import functional_call, grad, jacrev, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel


def plain_pass(case):
    """An ordinary forward and backward pass: the unit of time, and no peer."""
    parameters = list(case.parameters.values())
    return lambda tally, batch: torch.autograd.grad(case.loss(case.model, *batch[1:]), parameters)


def loop_gradients(case):
    """For batches of one."""
    gradients = plain_pass(case)

    def step(tally, batch):
        tally.add_gradients(batch.rows, [part[None] for part in gradients(tally, batch)])

    return step


def _factor(logits):
    """Rows whose outer products add up to the Hessian of cross entropy in the logits."""
    chances = logits.detach().softmax(0)
    roots = chances.sqrt()
    return roots.diag_embed() - roots[:, None] * chances


def loop_ggn(case):
    """For batches of one."""
    parameters = list(case.parameters.values())

    def step(tally, batch):
        logits = case.logits(case.model, batch.inputs)[0]
        for row in _factor(logits):
            gradients = torch.autograd.grad(logits, parameters, row, retain_graph=True)
            tally.add_gradients(batch.rows, [part[None] for part in gradients])

    return step


def loop_jacobian(case):
    """A backward pass per output serves the whole batch."""

    def step(tally, batch):
        inputs = batch.inputs.detach().requires_grad_()
        totals = case.logits(case.model, inputs).sum(0)
        rows = [torch.autograd.grad(total, inputs, retain_graph=True)[0] for total in totals]
        tally.add_jacobians(batch.rows, torch.stack(rows, 1))

    return step


def _transformed(function):
    """Fused attention has no batching rule on the CPU, and nothing needs the outer graph."""

    def call(*arguments):
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            return function(*arguments)

    return call


def _with_weights(model, weights):
    return lambda *args, **kwargs: functional_call(model, weights, args, kwargs)


def _detached(case):
    return {name: parameter.detach() for name, parameter in case.parameters.items()}


def func_gradients(case):
    def loss(weights, inputs, target):
        return case.loss(_with_weights(case.model, weights), inputs[None], target[None])

    gradients = _transformed(vmap(partial(grad(loss), _detached(case))))
    return lambda tally, batch: tally.add_gradients(batch.rows, gradients(*batch[1:]).values())


def func_ggn(case):
    def columns(weights, inputs):
        logits, pull = vjp(
            lambda w: case.logits(_with_weights(case.model, w), inputs[None])[0], weights
        )
        return vmap(pull)(_factor(logits))[0]

    gradients = _transformed(vmap(partial(columns, _detached(case))))

    def step(tally, batch):
        parts = gradients(batch.inputs).values()
        for sample in range(len(batch.rows)):
            tally.add_gradients(batch.rows, [part[sample] for part in parts])

    return step


def func_jacobian(case):
    jacobians = _transformed(vmap(jacrev(lambda inputs: case.logits(case.model, inputs[None])[0])))
    return lambda tally, batch: tally.add_jacobians(batch.rows, jacobians(batch.inputs))
