"""Which peer gives which quantity."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.benchmarks.peers import builtin, libraries


class Peer(NamedTuple):
    """
    Attributes:
        prepare: Takes a case and gives `step(tally, batch)`.
        alone: It takes one sample at a time.
        last_only: It computes the last parameter alone, and its time is scaled to all.
    """

    prepare: Callable
    alone: bool = False
    last_only: bool = False


def _from_gradients(peer):
    return dict.fromkeys(("norms", "variance", "save"), peer)


def _curvlinops(operator):
    return Peer(partial(libraries.curvlinops_diagonal, operator), last_only=True)


PEERS = {
    "loop": {
        **_from_gradients(Peer(builtin.loop_gradients, alone=True)),
        "ggn": Peer(builtin.loop_ggn, alone=True),
        "jacobian": Peer(builtin.loop_jacobian),
    },
    "torch.func": {
        **_from_gradients(Peer(builtin.func_gradients)),
        "ggn": Peer(builtin.func_ggn),
        "jacobian": Peer(builtin.func_jacobian),
    },
    "backpack": {
        "norms": Peer(libraries.backpack_norms),
        "variance": Peer(libraries.backpack_variance),
        "save": Peer(libraries.backpack_gradients),
        "ggn": Peer(partial(libraries.backpack_diagonal, "DiagGGNExact", "diag_ggn_exact")),
        "hessian": Peer(partial(libraries.backpack_diagonal, "DiagHessian", "diag_h")),
    },
    "opacus-hooks": _from_gradients(Peer(libraries.opacus_hooks)),
    "opacus-expanded": _from_gradients(Peer(libraries.opacus_expanded)),
    "opacus-ghost": {"norms": Peer(libraries.opacus_ghost)},
    "curvlinops": {
        "ggn": _curvlinops("GGNLinearOperator"),
        "hessian": _curvlinops("HessianLinearOperator"),
    },
}
PACKAGES = "backpack-for-pytorch", "opacus", "curvlinops-for-pytorch", "transformers", "timm"
