"""Gradient diagnostics for unmodified PyTorch models.

Public names load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradcli.analyses.buckets import buckets
    from gradcli.analyses.check import check
    from gradcli.analyses.doctor import doctor
    from gradcli.analyses.grads import grads
    from gradcli.analyses.hessian_diag import hessian_diag
    from gradcli.analyses.implicit import implicit
    from gradcli.analyses.jacobian import jacobian
    from gradcli.analyses.quantize import quantize
    from gradcli.analyses.sample_grads import sample_grads
    from gradcli.analyses.spectrum import spectrum
    from gradcli.analyses.tract import tract
    from gradcli.analyses.variance import variance
    from gradcli.errors import InputError, RunError
    from gradcli.layers.fixed_point import FixedPoint
    from gradcli.layers.tract import TrAct
    from gradcli.loading.problem import Problem
    from gradcli.loading.recipes import load
    from gradcli.reporting import report
    from gradcli.result import Result
    from gradcli.starting.project import init
    from gradcli.vectors import (
        assign_gradients,
        flatten_gradients,
        normalize_buckets,
        unflatten_gradients,
    )

_HOMES = {
    "FixedPoint": "layers.fixed_point",
    "InputError": "errors",
    "Problem": "loading.problem",
    "Result": "result",
    "RunError": "errors",
    "TrAct": "layers.tract",
    "assign_gradients": "vectors",
    "buckets": "analyses.buckets",
    "check": "analyses.check",
    "doctor": "analyses.doctor",
    "flatten_gradients": "vectors",
    "grads": "analyses.grads",
    "hessian_diag": "analyses.hessian_diag",
    "implicit": "analyses.implicit",
    "init": "starting.project",
    "jacobian": "analyses.jacobian",
    "load": "loading.recipes",
    "normalize_buckets": "vectors",
    "quantize": "analyses.quantize",
    "report": "reporting",
    "sample_grads": "analyses.sample_grads",
    "spectrum": "analyses.spectrum",
    "tract": "analyses.tract",
    "unflatten_gradients": "vectors",
    "variance": "analyses.variance",
}

__all__ = [
    "FixedPoint",
    "InputError",
    "Problem",
    "Result",
    "RunError",
    "TrAct",
    "assign_gradients",
    "buckets",
    "check",
    "doctor",
    "flatten_gradients",
    "grads",
    "hessian_diag",
    "implicit",
    "init",
    "jacobian",
    "load",
    "normalize_buckets",
    "quantize",
    "report",
    "sample_grads",
    "spectrum",
    "tract",
    "unflatten_gradients",
    "variance",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradcli' has no attribute {name!r}")
    return getattr(import_module(f"gradcli.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
