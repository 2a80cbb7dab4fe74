"""Hessian diagonal estimates against Hutchinson's: `python -m tests.benchmarks.probes`."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import gradcli
from tests.benchmarks.markdown import heading, row
from tests.benchmarks.networks import mlp
from tests.benchmarks.timing import machine, medians


def tanh_mlp():
    return mlp([784, 256, 128], nn.Tanh), torch.randn(256, 784)


def gelu_cnn():
    layers = nn.Conv2d(3, 8, 3), nn.GELU(), nn.AvgPool2d(2), nn.Conv2d(8, 16, 3), nn.GELU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 10)), torch.randn(64, 3, 16, 16)


def probing(model, x, saved):
    """The time to a relative error of 10% in the whole diagonal; the peer's stops at 100 times."""
    y = torch.randint(10, (len(x),))
    problem = gradcli.Problem(model, (x, y), device="cpu")
    gradcli.hessian_diag(problem, method="exact", save=saved)
    truth = torch.from_numpy(np.load(saved))

    def error(probes):
        gradcli.hessian_diag(problem, method="estimate", probes=probes, save=saved)
        return (torch.from_numpy(np.load(saved)) - truth).norm() / truth.norm()

    probes = next(count for count in (int(1.3**k) for k in range(40)) if error(count) <= 0.1)
    ours = medians({"ours": lambda: error(probes)}, repeats=3)["ours"]

    start, parameters = time.perf_counter(), list(model.parameters())
    grads = torch.autograd.grad(F.cross_entropy(model(x), y), parameters, create_graph=True)
    gradient, total = torch.cat([grad.flatten() for grad in grads]), torch.zeros_like(truth)
    for count in range(1, 10**6):
        signs = torch.randint(2, truth.shape) * 2.0 - 1
        products = torch.autograd.grad(gradient, parameters, signs, retain_graph=True)
        total += signs * torch.cat([product.flatten() for product in products])
        if count % 20 == 0:
            reached = (total / count - truth).norm() / truth.norm()
            if reached <= 0.1 or time.perf_counter() - start > 100 * ours:
                break
    return probes, ours, count, time.perf_counter() - start, f"{reached:.0%}"


def main():
    print(f"The time to an error of 10%; {machine()}")
    heading("Network", "Probes", "gradcli (s)", "Hutchinson's probes", "Time (s)", "Its error")
    with tempfile.TemporaryDirectory() as folder:
        for network in (tanh_mlp, gelu_cnn):
            torch.manual_seed(0)
            row(network.__name__, *probing(*network(), Path(folder) / "diagonal.npy"))


if __name__ == "__main__":
    main()
