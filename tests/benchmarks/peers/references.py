"""The right figures for a few samples, from float64 autograd on one at a time.

No code is shared with gradcli or with the peers' tallies. NaN marks an entry left uncomputed.
"""

import copy

import torch

HESSIAN_ENTRIES = 10


def _samples(case):
    """A float64 copy of the model, its parameters, and the samples in dataset order."""
    model = copy.deepcopy(case.model).double().cpu()
    ordered = sorted(case.batches(1), key=lambda batch: int(batch.rows))
    samples = [(x.double() if x.is_floating_point() else x, y) for _, x, y in ordered]
    return model, [model.get_parameter(name) for name in case.parameters], samples


def _gradients(outputs, inputs):
    """For each input, a flat gradient per output."""
    each = [torch.autograd.grad(output, inputs, retain_graph=True) for output in outputs]
    return [torch.stack(rows).flatten(1) for rows in zip(*each)]


def gradients(case):
    model, parameters, samples = _samples(case)
    losses = (case.loss(model, *sample) for sample in samples)
    return dict(zip(case.parameters, _gradients(losses, parameters)))


def norms(case):
    return {"grad_norm": sum(g.norm(dim=1) ** 2 for g in gradients(case).values()).sqrt()}


def variance(case):
    figures = {}
    for name, rows in gradients(case).items():
        mean = rows.mean(0)
        figures[f"{name} mean_norm"] = mean.norm()
        figures[f"{name} deviation"] = rows.sub_(mean).norm() / (len(rows) - 1) ** 0.5
    return figures


def ggn(case):
    """Under cross entropy, an entry is the variance of the logits' derivative over the softmax."""
    model, parameters, samples = _samples(case)
    totals = dict.fromkeys(case.parameters, 0)
    for inputs, _ in samples:
        logits = case.logits(model, inputs)[0]
        chances = logits.detach().softmax(0)
        for name, rows in zip(totals, _gradients(logits, parameters)):
            totals[name] += chances @ (rows - chances @ rows).square() / len(samples)
    return totals


def hessian(case):
    """The entries of each parameter that have the largest gradient."""
    model, parameters, samples = _samples(case)
    loss = sum(case.loss(model, *sample) for sample in samples) / len(samples)
    slopes, figures = torch.autograd.grad(loss, parameters, create_graph=True), {}
    for name, parameter, slope in zip(case.parameters, parameters, slopes):
        slope = slope.flatten()
        chosen = slope.abs().topk(min(HESSIAN_ENTRIES, len(slope))).indices
        figures[name] = torch.full_like(slope, torch.nan)
        figures[name][chosen] = _gradients(slope[chosen], [parameter])[0][:, chosen].diagonal()
    return figures


def jacobian(case):
    model, _, samples = _samples(case)
    matrices = torch.stack(
        [_gradients(case.logits(model, x.requires_grad_())[0], [x])[0] for x, _ in samples]
    )
    threshold = max(matrices.shape[1:]) * torch.finfo(torch.float32).eps
    return {
        "frobenius_norm": torch.linalg.matrix_norm(matrices),
        "spectral_norm": torch.linalg.matrix_norm(matrices, 2),
        "rank": torch.linalg.matrix_rank(matrices, rtol=threshold).double(),
    }


def error(actual, expected):
    """The worst figure's relative error. A figure counts as at least 1e-4 of the largest."""
    known = {name: ~values.isnan() for name, values in expected.items()}
    sizes = torch.stack([values[known[name]].norm() for name, values in expected.items()])
    gaps = [
        (torch.as_tensor(actual[name]).cpu() - values)[known[name]].norm()
        for name, values in expected.items()
    ]
    return float((torch.stack(gaps) / sizes.clamp(min=1e-4 * sizes.max())).max())
