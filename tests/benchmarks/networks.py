"""Ten-class classifiers of any width and depth."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(widths: Sequence[int], act: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """`widths` starts with the input's."""
    hidden = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), act())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], 10))


def cnn(channels: Sequence[int], dense: Sequence[int], side: int) -> nn.Module:
    """Convolutions and then dense layers, laid out like the 3C3D benchmark network."""
    layers = nn.Sequential()
    for number, (a, b) in enumerate(pairwise([3, *channels])):
        conv = nn.Conv2d(a, b, 3 if number else 5, padding=int(number > 1))
        layers.extend([conv, nn.ReLU(), nn.MaxPool2d(3, 2, 1)])
    features = layers(torch.zeros(1, 3, side, side)).numel()
    return nn.Sequential(*layers, nn.Flatten(), *mlp([features, *dense]))


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _pooled(width: int, blocks: Sequence[nn.Module], last: int) -> nn.Module:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(last, 10)
    return nn.Sequential(_conv_norm(3, width, 3, 1), nn.ReLU(), *blocks, *head)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _conv_norm(inputs, outputs, 3, stride)
        self.second = _conv_norm(outputs, outputs, 3, 1)
        self.skip = _conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))


def resnet(width: int, stages: Sequence[int]) -> nn.Module:
    """For small images. ResNet-18 has width 64 and four stages of two blocks."""
    widths = [width, *(width << stage for stage, depth in enumerate(stages) for _ in range(depth))]
    return _pooled(width, [_Residual(a, b) for a, b in pairwise(widths)], widths[-1])


def depthwise(width: int, depth: int) -> nn.Module:
    """Separable convolutions as in MobileNet: every other one halves the image."""
    widths, blocks = [width << (number + 1) // 2 for number in range(depth + 1)], []
    for a, b in pairwise(widths):
        blocks += _conv_norm(a, a, 3, b // a, a), nn.ReLU(), _conv_norm(a, b, 1, 1), nn.ReLU()
    model = _pooled(width, blocks, widths[-1])
    for layer in model.modules():
        if isinstance(
            layer, nn.Conv2d
        ):  # By default the signal would fade out within a few blocks.
            nn.init.kaiming_normal_(layer.weight)
    return model


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Encoder(nn.Module):
    """A pre-norm transformer encoder."""

    def __init__(self, vocab: int, width: int, length: int, depth: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        steps = torch.arange(x.shape[1], device=x.device).expand_as(x)
        return self.head(self.norm(self.blocks(self.tokens(x) + self.positions(steps))).mean(1))


class Recurrent(nn.Module):
    """An LSTM, read at its last step."""

    def __init__(self, features: int, width: int, depth: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, width, depth, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])
