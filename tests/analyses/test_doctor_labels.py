"""Finding flipped labels over checkpoints, and `doctor` over a series of them."""

import re
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import gradcli
from sample_models.digits import MLP
from tests.analyses.test_doctor import COLUMNS, mlp, points

DIGITS = Path(__file__).parents[2] / "sample_models" / "data" / "digits.csv"


def trained_on_flipped_labels(seed, folder, epochs=8):
    torch.manual_seed(seed)
    table = pd.read_csv(DIGITS)
    y, x = torch.tensor(table.pop("label").to_numpy()), torch.tensor(table.to_numpy()) / 16
    flipped = torch.randperm(len(y))[: round(0.05 * len(y))]
    y[flipped] = (y[flipped] + torch.randint(1, 10, flipped.shape)) % 10
    model, losses = MLP(), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(epochs):
        for batch in torch.randperm(len(y)).split(32):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        torch.save(model.state_dict(), folder / f"epoch{epoch}.pt")
        losses.append(F.cross_entropy(model(x), y, reduction="none").detach())
    return gradcli.Problem(model, (x, y)), set(flipped.tolist()), torch.stack(losses).mean(0)


@pytest.mark.parametrize("seed", range(3))
def test_flipped_labels_rank_first(seed, tmp_path):
    problem, flipped, mean_losses = trained_on_flipped_labels(seed, tmp_path)
    runs = str(tmp_path / "*.pt")
    (row,) = gradcli.doctor(problem, checkpoints=runs).table.itertuples()
    named = list(map(int, re.findall(r"\d+", row.where)))
    assert (row.checkpoint, row.check) == ("mean", "suspect_labels")
    assert named == mean_losses.topk(10).indices.tolist() and flipped.issuperset(named)
    assert row.value == pytest.approx(mean_losses.max().item(), rel=1e-5)
    assert "--sort mean_loss" in row.advice

    top = gradcli.sample_grads(problem, sort="mean_loss", top=len(flipped), checkpoints=runs)
    assert len(flipped & set(top.table["sample"])) >= 0.85 * len(flipped)


def test_a_series_shows_where_training_broke(tmp_path):
    model = mlp(6, 8, 3)
    torch.save(model.state_dict(), tmp_path / "step9.pt")
    torch.save(model.state_dict() | {"2.bias": torch.full([3], torch.nan)}, tmp_path / "step10.pt")
    problem = gradcli.Problem(model, points(12), checkpoints=str(tmp_path / "*.pt"))
    result = gradcli.doctor(problem, "error")
    assert list(result.table.columns) == ["checkpoint", *COLUMNS] and result.failed
    (row,) = result.table[result.table["severity"] == "error"].itertuples()
    assert row.check == "nonfinite" and "step10" in row.checkpoint
    assert not gradcli.doctor(problem, "error", checkpoints=None).failed
