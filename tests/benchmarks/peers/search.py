"""Finding the fastest peers and their best batch sizes, in as few batches as will tell."""

import math
from dataclasses import dataclass, field

from tests.benchmarks.peers.runner import Runner, bounded_memory

# A batch's time in seconds decides how far one measurement is trusted.
_NOISY = 0.02  # below it, a peer is dropped only if it is far behind
_CHEAP = 0.1  # below it, a batch is tried again, and a size without a gain ends nothing
_COSTLY = 0.4  # above it, one size without a gain ends the search, instead of two
_GAIN = 0.97
_HOPELESS = 1.2


@dataclass
class Entrant:
    """A peer that passed its check, with the timing at each batch size tried."""

    runner: Runner
    sizes: list[int]
    timings: dict = field(default_factory=dict)
    failure: Exception | None = None

    @property
    def size(self):
        return min(self.timings, key=lambda size: self.timings[size].seconds)

    @property
    def seconds(self):
        return min((timing.seconds for timing in self.timings.values()), default=math.inf)

    def timing(self, seconds):
        """At the best size, on as many batches as take about `seconds`."""
        return self.runner.timing(self.size, max(1, round(seconds / self.timings[self.size].spent)))

    def climb(self):
        """Try the next size."""
        size = self.sizes.pop(0)
        try:
            with bounded_memory(self.runner.case.device):
                tries = [self.runner.timing(size, 1)]
                while len(tries) < 3 and sum(timing.spent for timing in tries) < _CHEAP:
                    tries.append(self.runner.timing(size, 1))
        except (RuntimeError, MemoryError) as error:
            self.sizes, self.failure = [], error
        else:
            self.timings[size] = min(tries)

    def may_win(self, best):
        """Whether a larger batch could improve on its own time and come near the `best`."""
        if not self.sizes or len(self.timings) < 2:
            return bool(self.sizes)
        *_, before, last = self.timings.values()
        if last.spent < _NOISY and last.seconds < 100 * best:
            return True
        # If a batch costs a + b * size, no size does better than twice the last gain.
        if min(2 * last.seconds - before.seconds, before.seconds) > _HOPELESS * best:
            return False
        if last.spent < _CHEAP:
            return True
        times = [timing.seconds for timing in self.timings.values()]
        recent = 1 if last.spent > _COSTLY else 2
        return min(times[-recent:]) < _GAIN * min(times[:-recent], default=math.inf)


def ladder(samples):
    """Powers of two up to the number of samples. One sample at a time is the loop's part."""
    return [2**power for power in range(1, samples.bit_length())]


def race(entrants):
    """Double every peer's batch size in step, for as long as that may help it."""
    running = list(entrants)
    while running:
        for entrant in running:
            entrant.climb()
        best = min(entrant.seconds for entrant in entrants)
        running = [entrant for entrant in running if entrant.may_win(best)]
