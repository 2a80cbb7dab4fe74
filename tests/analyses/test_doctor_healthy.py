"""No error or warning for a healthy model, however it is built."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradcli
from tests.analyses.test_doctor import findings, mlp, points, serious
from tests.models import Net

RECIPES = Path(__file__).parents[2] / "recipes"


def zeroed(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def tokens():
    return torch.randint(5, (16, 7))


def lora():
    model = Net(
        lambda m, x: m.head((m.base(x) + m.b(m.a(x))).relu()),
        base=nn.Linear(6, 8).requires_grad_(False),
        a=nn.Linear(6, 2, bias=False),
        b=zeroed(nn.Linear(2, 8, bias=False)),
        head=nn.Linear(8, 3).requires_grad_(False),
    )
    return model, points()


def zero_gamma_under_a_zero_head():
    branch = nn.Sequential(*mlp(6, 8, 6), zeroed(nn.BatchNorm1d(6)))
    model = Net(lambda m, x: m.head(x + m.branch(x)), branch=branch, head=zeroed(nn.Linear(6, 3)))
    return model, points(), "cross_entropy", {"mode": "train"}


def scalar_gate():
    parts = {"gate": torch.zeros(()), "branch": mlp(6, 8, 6), "head": nn.Linear(6, 3)}
    return Net(lambda m, x: m.head(x + m.gate.tanh() * m.branch(x)), **parts), points()


def cancelling_gradients():
    x = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    return zeroed(nn.Linear(2, 2)), (x, torch.tensor([0, 1, 1, 0]))


def tied_with_unused_rows():
    def body(m, ids):
        x = m.block(m.table(ids) + m.places[: ids.shape[1]])
        return x @ m.table.weight.T

    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Net(body, table=nn.Embedding(500, 8), places=torch.zeros(512, 8), block=block)
    return model, (tokens(),) * 2, "causal_lm"


def recurrent():
    parts = {"table": nn.Embedding(900, 4), "rnn": nn.LSTM(4, 8, 2), "head": nn.Linear(8, 3)}
    model = Net(lambda m, ids: m.head(m.rnn(m.table(ids).transpose(0, 1))[0][-1]), **parts)
    return model, (tokens() + 800, points(16)[1])


def sparse_features():
    x, y = torch.zeros(64, 200), points()[1]
    x[:, :6] = points()[0]
    return Net(lambda m, x: (x @ m.w).tanh() @ m.v, w=torch.randn(200, 8), v=torch.randn(8, 3)), (
        x,
        y,
    )


def few_outputs_read():
    return mlp(6, 8, 100), (points()[0], torch.randn(64)), lambda out, y: (out[:, 0] - y) ** 2


def log_softmax_with(loss):
    return lambda: (nn.Sequential(mlp(6, 8, 3), nn.LogSoftmax(1)), points(), loss)


def sigmoid_with(loss):
    return lambda: (nn.Sequential(mlp(6, 8, 1), nn.Sigmoid()), (points()[0], torch.rand(64)), loss)


def softmax_with_its_own_log():
    model = nn.Sequential(mlp(6, 8, 3), nn.Softmax(1))
    return model, points(), lambda p, y: F.nll_loss(p.log(), y, reduction="none")


def logits_between_zero_and_one():
    model = nn.Linear(6, 1)
    model.bias.data.fill_(0.5)
    return model, (points()[0] / 100, points()[1] % 2), "bce"


def normalises_its_input():
    x, y = points()
    return (
        nn.Sequential(nn.BatchNorm1d(6), mlp(6, 8, 3)),
        (300 * x, y),
        "cross_entropy",
        {"mode": "train"},
    )


def divides_its_pixels():
    return Net(lambda m, x: m.net(x / 255), net=mlp(6, 8, 3)), (
        255 * torch.rand(64, 6),
        points()[1],
    )


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.head = nn.Linear(4, 1), nn.Linear(4, 3)

    def forward(self, items, mask):
        weights = (self.score(items) + mask[..., None]).softmax(1)
        return {"logits": self.head((weights * items).sum(1))}


def additive_mask():
    masks = -1e9 * (torch.rand(16, 5) < 0.4) * (torch.arange(5) > 0)
    data = [{"items": torch.randn(5, 4), "mask": m, "labels": i % 3} for i, m in enumerate(masks)]
    return Masked(), data


def loss_of_a_whole_batch():
    return mlp(6, 8, 1), (points()[0], torch.randn(64, 1)), lambda out, y: (out - y).norm()


def perfect_fit():
    model, x = nn.Linear(6, 1), points()[0]
    return model, (x, model(x).detach().sign()), lambda out, y: (-out * y).relu()[:, 0]


def weight_norm_and_dropout():
    first = nn.utils.parametrizations.weight_norm(nn.Linear(6, 8))
    model = nn.Sequential(first, nn.PReLU(8), nn.Dropout(), nn.LayerNorm(8), nn.Linear(8, 3))
    return model, points(), "cross_entropy", {"mode": "train"}


def transposed_convolution():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.ConvTranspose1d(4, 2, 3, groups=2))
    return model, (torch.randn(16, 2, 9),) * 2, "mse"


HEALTHY = {
    **{
        case.__name__: case
        for case in (
            *(lora, zero_gamma_under_a_zero_head, scalar_gate, cancelling_gradients),
            *(tied_with_unused_rows, recurrent, sparse_features, few_outputs_read),
            *(softmax_with_its_own_log, logits_between_zero_and_one, normalises_its_input),
            *(divides_its_pixels, additive_mask, loss_of_a_whole_batch, perfect_fit),
            *(weight_norm_and_dropout, transposed_convolution),
        )
    },
    "log_softmax_nll": log_softmax_with("nll"),
    "log_softmax_cross_entropy": log_softmax_with("cross_entropy"),
    "sigmoid_mse": sigmoid_with("mse"),
    "sigmoid_bce_of_probabilities": sigmoid_with(nn.BCELoss()),
    "one_sample": lambda: (mlp(6, 64, 64, 3), points(1)),
    "biases_only": lambda: (mlp(6, 8, 3), points(), "cross_entropy", {"params": "*bias"}),
    "bfloat16": lambda: (mlp(6, 8, 3), points(), "cross_entropy", {"dtype": "bfloat16"}),
    "large_constant": lambda: (nn.Linear(6, 3), (torch.full((64, 6), 1.7e9 + 0.1), points()[1])),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_models(case):
    model, data, *rest = HEALTHY[case]()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    table = findings(model, data, *rest[:1], **(rest[1] if len(rest) > 1 else {}))
    assert serious(table) == []
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_zero_initialised_layer_is_explained():
    (note,) = gradcli.doctor(gradcli.Problem(*lora())).notes
    assert "start at zero: b.weight" in note


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.name, marks=[pytest.mark.pretrained] * ("hf:" in path.read_text()))
        for path in sorted(RECIPES.glob("*.yaml"))
    ],
)
def test_bundled_recipes(name):
    result = gradcli.doctor(gradcli.load(RECIPES / name), "warning")
    assert serious(result.table) == [] and not result.failed


@pytest.mark.pretrained
def test_pretrained_resnet(tmp_path):
    from PIL import Image
    from sklearn.datasets import load_sample_images

    (tmp_path / "images" / "n0").mkdir(parents=True)
    for number, photo in enumerate(load_sample_images().images * 12):
        top, left = 15 * (number // 2), 30 * (number // 2)
        crop = Image.fromarray(photo[top : top + 256, left : left + 256])
        crop.save(tmp_path / "images" / "n0" / f"{number}.png")
    classes = ", ".join(f"n{i}" for i in range(1000))
    (tmp_path / "recipe.yaml").write_text(
        f"model: {{timm: resnet18.a1_in1k}}\ndata: {{images: images, classes: [{classes}]}}\n"
        "loss: cross_entropy\n"
    )
    assert serious(gradcli.doctor(gradcli.load(tmp_path / "recipe.yaml")).table) == []
