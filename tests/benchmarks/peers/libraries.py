"""The peers from other packages, which the `peers` extra installs. Each works on its own copy."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


class LeftOut(Exception):
    """The peer has no result for some parameters."""


def fields(case, model, field):
    """What a library has hung on each parameter."""
    values = {name: getattr(model.get_parameter(name), field, None) for name in case.parameters}
    missing = [name for name, value in values.items() if value is None]
    if missing:
        raise LeftOut(f"leaves out {len(missing)} of {len(values)} parameters")
    return list(values.values())


def _backpack(case, extension):
    """A function that runs a batch, and gives the model with the extension's results on it."""
    from backpack import backpack, extend, extensions

    second_order = extension.startswith("Diag")
    branches = any(isinstance(layer, nn.Identity) for layer in case.model.modules())
    model = extend(copy.deepcopy(case.model), use_converter=second_order and branches)
    criterion = extend(nn.CrossEntropyLoss(reduction="sum"))

    def run(batch):
        model.zero_grad()
        _, inputs, targets = batch
        if second_order:
            loss = criterion(case.logits(model, inputs), targets)
        else:
            loss = case.loss(model, inputs, targets)
        with backpack(getattr(extensions, extension)()):
            loss.backward()
        return model

    return run


def backpack_norms(case):
    run = _backpack(case, "BatchL2Grad")
    return lambda tally, batch: tally.add_squares(batch.rows, fields(case, run(batch), "batch_l2"))


def backpack_variance(case):
    """Its `Variance` would compute the mean gradient a second time."""
    run = _backpack(case, "SumGradSquared")

    def step(tally, batch):
        model = run(batch)
        tally.add_sums(fields(case, model, "grad"), fields(case, model, "sum_grad_squared"))

    return step


def backpack_gradients(case):
    run = _backpack(case, "BatchGrad")

    def step(tally, batch):
        tally.add_gradients(batch.rows, fields(case, run(batch), "grad_batch"))

    return step


def backpack_diagonal(extension, field, case):
    run = _backpack(case, extension)
    return lambda tally, batch: tally.add_sums(fields(case, run(batch), field))


class _FixedNorm(nn.BatchNorm2d):
    """Keeps to its running statistics in training mode, the only one in which Opacus records."""

    def forward(self, x):
        return self.normalized(x, self.weight, self.bias)

    def normalized(self, x, *affine):
        return F.batch_norm(x, self.running_mean, self.running_var, *affine, eps=self.eps)

    def sample_gradients(self, activations, backprops):
        scaled = self.normalized(activations[0]).mul_(backprops)
        return {self.weight: scaled.sum((2, 3)), self.bias: backprops.sum((2, 3))}


def _for_hooks(case):
    """A copy that Opacus can hook, which computes what the model does in evaluation mode."""
    from opacus.grad_sample import register_grad_sampler
    from opacus.validators.lstm import fix

    register_grad_sampler(_FixedNorm)(_FixedNorm.sample_gradients)
    model = copy.deepcopy(case.model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.LSTM):
            model.set_submodule(name, fix(layer).to(case.device))
        elif isinstance(layer, nn.BatchNorm2d):
            layer.__class__ = _FixedNorm
        elif isinstance(layer, nn.Embedding):  # Its ghost norm fails on expanded positions.
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    for layer in model.modules():
        layer.training = any(p.requires_grad for p in layer.parameters(recurse=False))
    return model


def _opacus(case, model, wrapped, field):
    def run(batch):
        wrapped.zero_grad(set_to_none=True)
        case.loss(wrapped, *batch[1:]).backward()
        return fields(case, model, field)

    return run


def opacus_hooks(case):
    from opacus import GradSampleModule

    model = _for_hooks(case)
    wrapped = GradSampleModule(model, loss_reduction="sum", strict=False)
    run = _opacus(case, model, wrapped, "grad_sample")
    return lambda tally, batch: tally.add_gradients(batch.rows, run(batch))


def opacus_expanded(case):
    from opacus.grad_sample import GradSampleModuleExpandedWeights

    model = copy.deepcopy(case.model)
    wrapped = GradSampleModuleExpandedWeights(model, loss_reduction="sum")
    run = _opacus(case, model, wrapped, "grad_sample")
    return lambda tally, batch: tally.add_gradients(batch.rows, run(batch))


def opacus_ghost(case):
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    model = _for_hooks(case)
    wrapped = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", strict=False)
    run = _opacus(case, model, wrapped, "_norm_sample")
    return lambda tally, batch: tally.add_squares(batch.rows, [n.square() for n in run(batch)])


def curvlinops_diagonal(operator, case):
    """Its only exact diagonal takes a product per weight, so just the last parameter's is computed.

    Those are the cheapest products: scaled to all the weights, their time is a lower bound.
    """
    import curvlinops

    model, criterion = copy.deepcopy(case.model), nn.CrossEntropyLoss(reduction="sum")
    last = model.get_parameter(list(case.parameters)[-1])
    units = torch.eye(last.numel(), device=case.device)

    def step(tally, batch):
        data = [(batch.inputs, batch.targets)]
        matrix = getattr(curvlinops, operator)(
            model, criterion, [last], data, check_deterministic=False
        )
        tally.add_last((matrix @ units).diagonal().view_as(last))

    return step
