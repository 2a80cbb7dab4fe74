"""A model with its samples, both as a gradcli problem and as ready batches for anyone else."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_NO_TARGET = -100


class Batch(NamedTuple):
    """`rows` are the samples' positions in the data."""

    rows: Tensor
    inputs: Tensor
    targets: Tensor

    def to(self, device):
        return Batch(self.rows, self.inputs.to(device), self.targets.to(device))


class Case:
    """A classifier under cross entropy. The model is on the problem's device, the data not."""

    def __init__(self, problem, inputs, targets):
        self.problem, self._inputs, self._targets = problem, inputs, targets
        self.device = problem.settings.device
        self.model = problem.model.eval().to(self.device)
        self.parameters = {n: p for n, p in self.model.named_parameters() if p.requires_grad}

    def __len__(self):
        return len(self._inputs)

    def batches(self, size):
        whole = torch.arange(len(self)), self._inputs, self._targets
        return [Batch(*parts) for parts in zip(*(tensor.split(size) for tensor in whole))]

    def logits(self, model, inputs):
        return model(inputs)

    def loss(self, model, inputs, targets):
        """The sum of the samples' losses."""
        return F.cross_entropy(self.logits(model, inputs), targets, reduction="sum")


class TextCase(Case):
    """A causal language model. Batches are sorted by length and padded on the right."""

    def __init__(self, problem, lines):
        ids = [torch.tensor(line) for line in lines]
        super().__init__(problem, ids, [F.pad(line[1:], (0, 1), value=_NO_TARGET) for line in ids])

    def batches(self, size):
        order = torch.tensor([len(line) for line in self._inputs]).argsort(descending=True)
        return [
            Batch(
                rows,
                pad_sequence([self._inputs[row] for row in rows], True),
                pad_sequence([self._targets[row] for row in rows], True, _NO_TARGET),
            )
            for rows in order.split(size)
        ]

    def logits(self, model, inputs):
        # No token sees the padding after it, so no mask is needed. Module hooks need a row of
        # positions for each sample.
        steps = torch.arange(inputs.shape[1], device=inputs.device).expand(inputs.shape)
        return model(inputs, position_ids=steps, use_cache=False).logits

    def loss(self, model, inputs, targets):
        logits = self.logits(model, inputs)
        each = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return (each.view(targets.shape).sum(1) / (targets != _NO_TARGET).sum(1)).sum()
