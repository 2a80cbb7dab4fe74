"""Each quantity: gradcli's call, a peer's tally, the reference, and where it is measured."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gradcli
from tests.benchmarks.peers import references, tallies
from tests.benchmarks.workloads import WORKLOADS

_SUMMARIES = 1e-3
# One ReLU that rounds to the other side of zero moves a sample's gradient by up to a hundredth.
_ENTRIES = 3e-2


class Quantity(NamedTuple):
    """
    Attributes:
        call: gradcli's, given the problem and the path of a file that it may write.
        figures: gradcli's figures, in the reference's form, given a case and such a path.
        samples: The number of samples for each workload that it is measured on.
    """

    call: Callable
    figures: Callable
    tally: type[tallies.Tally]
    reference: Callable
    tolerance: float
    samples: dict[str, int]


def _norms(problem, path):
    return gradcli.sample_grads(problem)


def _variance(problem, path):
    return gradcli.variance(problem)


def _save(problem, path):
    return gradcli.sample_grads(problem, save=path)


def _diagonal(kind, problem, path):
    return gradcli.hessian_diag(problem, kind, method="exact", save=path)


def _jacobian(problem, path):
    return gradcli.jacobian(problem)


def _columns(call, names, case, path):
    table = call(case.problem, path).table
    return {name: table[name].to_numpy(copy=True) for name in names}


def _moments(case, path):
    figures = {}
    for row in _variance(case.problem, path).table.itertuples():
        figures[f"{row.name} mean_norm"] = row.mean_norm
        figures[f"{row.name} deviation"] = (row.variance * row.numel) ** 0.5
    return figures


def _saved(call, case, path):
    call(case.problem, path)
    return tallies.by_parameter(case, path)


def _curvature(kind, reference, samples):
    """The diagonal is saved only to be checked."""
    call = partial(_diagonal, kind)
    return Quantity(
        lambda problem, path: call(problem, None),
        partial(_saved, call),
        tallies.Diagonal,
        reference,
        _ENTRIES,
        samples,
    )


_EVERY = {name: workload.samples for name, workload in WORKLOADS.items()}

QUANTITIES = {
    "norms": Quantity(
        _norms,
        partial(_columns, _norms, ["grad_norm"]),
        tallies.Norms,
        references.norms,
        _SUMMARIES,
        _EVERY,
    ),
    "variance": Quantity(
        _variance,
        _moments,
        tallies.Variance,
        references.variance,
        5 * _SUMMARIES,
        _EVERY | {"mlp": 16384, "tanh_mlp": 49152, "gpt2_short": 96, "gpt2_long": 24},
    ),
    "save": Quantity(
        _save,
        partial(_saved, _save),
        tallies.Saved,
        references.gradients,
        _ENTRIES,
        {"tanh_mlp": 1024, "cnn": 192, "vit": 192},
    ),
    "ggn": _curvature(
        "ggn",
        references.ggn,
        {"mlp": 4096, "tanh_mlp": 16384, "cnn": 256, "depthwise": 128, "vit": 64},
    ),
    "hessian": _curvature(
        "hessian", references.hessian, {"mlp": 4096, "tanh_mlp": 12288, "cnn": 256}
    ),
    "jacobian": Quantity(
        _jacobian,
        partial(_columns, _jacobian, tallies.Jacobians.COLUMNS),
        tallies.Jacobians,
        references.jacobian,
        _SUMMARIES,
        {"mlp": 4096, "tanh_mlp": 12288, "cnn": 256, "resnet18": 32, "vit": 128, "lstm": 256},
    ),
}
