import os
from dataclasses import replace

import pytest
import torch

from gradcli.engine import choices


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="what `device: auto` means, such as cuda")


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    name, device_of = request.config.getoption("--device"), choices.device_of

    def chosen(settings):
        return device_of(replace(settings, device=name) if settings.device == "auto" else settings)

    monkeypatch.setattr(choices, "device_of", chosen)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def pytest_configure(config):
    """Workers that each used every core would spend their time waiting for one another."""
    if hasattr(config, "workerinput"):
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
