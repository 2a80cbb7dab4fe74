"""The forward check: is a sample's loss the same in its batch as alone, and if not, why not?"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradcli.engine.loop import plain_gradients
from gradcli.engine.memory import is_out_of_memory
from gradcli.engine.session import Run, Session
from gradcli.errors import Recoverable
from gradcli.precision import tolerance


@dataclass(frozen=True)
class Behaviour:
    """How a model treats a batch.

    Attributes:
        interacting: A sample's loss depends on the others, as under BatchNorm in training mode.
        random: Two passes over one batch differ, as under dropout.
        solitary: Batches fail, or their padding changes the result, so samples must run alone.
        sociable: A batch of one fails.
    """

    interacting: bool = False
    random: bool = False
    solitary: bool = False
    sociable: bool = False

    @property
    def in_batch(self) -> bool:
        """Whether a sample's gradient can only be taken inside its batch."""
        return self.interacting or self.random or self.sociable


class Restart(Recoverable):
    """A batch showed that the samples need other treatment, after some of them were counted.

    Attributes:
        most: The largest batch to use, where memory ran out.
        centred: Whether it was running sums that failed, in taking a variance.
    """

    def __init__(
        self, behaviour: Behaviour | None, most: int = sys.maxsize, centred: bool = False
    ) -> None:
        super().__init__(behaviour, most, centred)
        self.behaviour, self.most, self.centred = behaviour, most, centred


class _Outcome(NamedTuple):
    loss: Tensor
    scores: Tensor | None


def examined(session: Session, run: Run, suspects: Sequence[int]) -> Behaviour:
    """Compare the `suspects` of a run of several samples with themselves alone."""
    group = run.group
    try:
        alone = [_outcome(session.forward(group.pick([i]), watched=False), 0) for i in suspects]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        alone = []
    extents = session.extents(group)
    largest, smallest = extents.index(max(extents)), extents.index(min(extents))
    padded = largest != smallest
    if alone and all(_agree(run, i, outcome) for i, outcome in zip(suspects, alone)):
        unmasked = padded and "attention_mask" not in run.batch.kwargs
        return Behaviour(solitary=unmasked and _padding_pulls(session, run, smallest, largest))

    again = session.forward(group, watched=False, variation=1)
    random = not all(_agree(run, i, _outcome(again, i)) for i in range(len(group)))
    del again
    # Among copies of the first and the largest sample, the first keeps its padding and dropout.
    twins = session.forward(group.pick([0, *[largest] * (len(group) - 1)]), watched=False)
    interacting = not _agree(run, 0, _outcome(twins, 0))
    if interacting or random or not alone:
        return Behaviour(interacting=interacting, random=random, sociable=not alone)
    return Behaviour(interacting=not padded, solitary=padded)


def _padding_pulls(session: Session, run: Run, smallest: int, largest: int) -> bool:
    """Whether padding gets gradient. It can add nothing to the loss, as through a zero bias."""
    passes = (
        session.forward(run.group.pick(picks), watched=False)
        for picks in ([smallest], [smallest, largest])
    )
    alone, padded = (plain_gradients(each.losses[0], session.parameters) for each in passes)
    if not alone or not all(grad.isfinite().all() for grad in alone.values()):
        return False
    errors = [(padded.pop(name, 0) - grad).norm() for name, grad in alone.items()]
    errors += [grad.norm() for grad in padded.values()]
    size = torch.stack([grad.norm() for grad in alone.values()]).norm()
    return not torch.stack(errors).norm() <= tolerance(run.watch.precision) * size


def _outcome(run: Run, sample: int) -> _Outcome:
    return _Outcome(run.losses[sample].detach(), None if run.scores is None else run.scores[sample])


def _agree(run: Run, sample: int, other: _Outcome) -> bool:
    """Whether the outcomes differ by no more than rounding."""
    own, precision = _outcome(run, sample), run.watch.precision
    slack = tolerance(precision) * _largest(run.losses.detach())
    if own.scores is None or other.scores is None or own.scores.shape != other.scores.shape:
        return _close(own.loss, other.loss, slack)
    size = _largest(own.scores)
    # A loss near zero is a small difference of large scores, and keeps their rounding error.
    slack += 8 * torch.finfo(precision).eps * min(size, 1.0)
    scores_agree = _close(own.scores, other.scores, tolerance(precision) * size)
    return scores_agree and _close(own.loss, other.loss, slack)


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0).max())


def _close(first: Tensor, second: Tensor, slack: float) -> bool:
    return torch.allclose(first, second.to(first.dtype), rtol=0, atol=slack, equal_nan=True)
