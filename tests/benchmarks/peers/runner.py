"""Running a peer over a case: in full for its figures, or in part for its time."""

import resource
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.benchmarks.cases import Case
from tests.benchmarks.timing import now


class Timing(NamedTuple):
    """`seconds` are for all the samples, `scaled` or not from those `spent` on batches."""

    seconds: float
    scaled: bool
    spent: float


@dataclass
class Runner:
    """
    Attributes:
        step: Adds a batch to a tally.
        tally: Makes one from the case and the path; None for a step that keeps nothing.
        share: The part of a batch's whole work that the step does.
    """

    case: Case
    step: object
    tally: object
    path: Path
    share: float = 1.0
    _batches: dict = field(default_factory=dict)

    def batches(self, size):
        if size not in self._batches:
            self._batches = {size: self.case.batches(size)}
        return self._batches[size]

    def _run(self, batches):
        """The figures, the time of the batches, and that of what is done once."""
        device = self.case.device
        self.path.unlink(missing_ok=True)
        start = now(device)
        tally = self.tally and self.tally(self.case, self.path)
        opened = now(device)
        for batch in batches:
            self.step(tally, batch.to(device))
        added = now(device)
        figures = tally and tally.result()
        return figures, added - opened, opened - start + now(device) - added

    def figures(self, size):
        return self._run(self.batches(size))[0]

    def timing(self, size, count):
        """Time `count` batches, spread evenly over the data. Only the batches' time is scaled."""
        batches = self.batches(size)
        if count < len(batches):
            full = len(self.case) // size
            batches = [batches[(2 * i + 1) * full // (2 * count)] for i in range(count)]
        done = self.share * sum(len(batch.rows) for batch in batches) / len(self.case)
        _, spent, once = self._run(batches)
        return Timing(once + spent / done, done < 1, spent)


@contextmanager
def bounded_memory(device):
    """An allocation beyond half of the free memory fails, instead of getting the process killed.

    CUDA raises such an error by itself, and reserves more address space than this would allow.
    """
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if device == "cpu" and before[0] == resource.RLIM_INFINITY:
        limit = psutil.Process().memory_info().data + psutil.virtual_memory().available // 2
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
