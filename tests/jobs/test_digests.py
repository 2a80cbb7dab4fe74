"""Whatever a dataset gives has a checksum, which changes when it does."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from gradcli.digests import digest


@dataclass(slots=True)
class Slotted:
    value: int


def _graph(n):
    graph = SimpleNamespace(store=SimpleNamespace(x=torch.tensor(n)), library=np)
    graph.store.parent = graph
    return graph


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.full((3, 5), n)[2:, 0],
        lambda n: torch.tensor(n, dtype=torch.bfloat16).expand(1),
        lambda n: torch.tensor([n * 1j]).conj(),
        lambda n: (torch.eye(3) * n).to_sparse(),
        lambda n: (torch.zeros(0, 2), np.zeros((0, 2)), n),
        lambda n: np.array([n], "datetime64[D]"),
        lambda n: np.array(str(n), object),
        lambda n: np.array(float(n)),
        lambda n: {"image": Image.new("L", (2, 2), n), "nothing": None},
        lambda n: [Slotted(n), object()],
        _graph,
    ],
)
def test_equal_for_equal_items_only(make):
    assert digest(make(1)) == digest(make(1)) != digest(make(2))
