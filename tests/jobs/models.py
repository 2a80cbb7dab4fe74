"""Models and data for recipes that run in other processes. Variables make them misbehave."""

import os
import signal
import time

import torch
from torch import nn

import gradcli


class Net(nn.Module):
    """Sample 4 alone reaches `rare`, so some ranks never see it."""

    def __init__(self, middle="Identity"):
        super().__init__()
        self.first, self.last = nn.Linear(5, 30), nn.Linear(30, 3)
        self.middle = {"Identity": nn.Identity(), "Dropout": nn.Dropout(0.3)}.get(middle)
        self.middle = self.middle or nn.BatchNorm1d(30)
        self.rare = nn.Parameter(torch.ones(3))

    def forward(self, x):
        trouble(x)
        scores = self.last(self.middle(self.first(x).tanh()).tanh())
        marked = x[:, :1] == 0.125
        return scores + marked * self.rare if marked.any() else scores


class Late(Net):
    """Mixes the samples of the batch that holds sample 22, and of no other."""

    def forward(self, x):
        return super().forward(x - x.mean(0) if (x[:, 0] == 0.25).any() else x)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.last = nn.Embedding(20, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.last(self.table(x).tanh().mean(1))


class Cell(nn.Linear):
    def forward(self, z, x):
        return (0.5 * super().forward(z) + x).tanh()


def equilibrium():
    return nn.Sequential(nn.Linear(5, 6), gradcli.FixedPoint(Cell(6, 6)), nn.Linear(6, 3))


def data(count=23, tokens=False, nan=None):
    generator = torch.Generator().manual_seed(int(os.environ.get("DATA_SEED", 0)))
    x, y = torch.randn(23, 5, generator=generator), torch.arange(23) % 3
    x[4, 0], x[22, 0] = 0.125, 0.25
    if nan is not None:
        x[nan, 1] = torch.nan
    return (torch.randint(20, (23, 6), generator=generator) if tokens else x)[:count], y[:count]


def trouble(x):
    time.sleep(float(os.environ.get("SLEEP", 0)))
    if (x[:, 0] == 0.25).any():
        if os.environ.get("AT_LAST_SAMPLE") == "raise":
            raise KeyError("the last sample")
        if name := os.environ.get("AT_LAST_SAMPLE"):
            os.kill(os.getpid(), getattr(signal, name))
