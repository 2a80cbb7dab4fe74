"""One quantity on one workload: check everyone, find the fastest peers, and time them in turn."""

import gc
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tests.benchmarks.peers import references
from tests.benchmarks.peers.builtin import plain_pass
from tests.benchmarks.peers.libraries import LeftOut
from tests.benchmarks.peers.runner import Runner, bounded_memory
from tests.benchmarks.peers.search import Entrant, ladder, race
from tests.benchmarks.timing import interleaved, seconds

_PEER_SECONDS, _PLAIN_SECONDS = 0.7, 0.25
_CLOSE = 1.15


class Standing(NamedTuple):
    """A peer's seconds for all the samples at its best batch `size`, scaled from those `timed`."""

    seconds: float
    size: int
    timed: int


@dataclass
class Cell:
    """
    Attributes:
        wrong: How gradcli differs from the reference, if it does.
        finalists: The peers that were timed in turn with gradcli.
        others: The slower peers, with their times from the search.
        rejected: Why each of the remaining peers does not count.
    """

    samples: int
    ours: float = 0.0
    plain: float = 0.0
    wrong: str | None = None
    finalists: dict[str, Standing] = field(default_factory=dict)
    others: dict[str, Standing] = field(default_factory=dict)
    rejected: dict[str, str] = field(default_factory=dict)

    @property
    def fastest(self):
        return min(self.finalists, key=self.finalists.get, default=None)

    @property
    def ratio(self):
        """The speed-up over the fastest peer; None where there is nothing right to compare."""
        if self.wrong or not self.finalists:
            return None
        return self.finalists[self.fastest].seconds / self.ours


def _fault(figures, expected, tolerance):
    error = references.error(figures, expected)
    return None if error <= tolerance else f"wrong by {error:.1e}"


def _failure(error):
    if isinstance(error, LeftOut):
        return str(error)
    return f"fails ({type(error).__name__}: {' '.join(str(error).split())[:70]})"


def _entrant(peer, quantity, few, expected, case, path):
    """The peer, ready to be timed, or the reason why it does not count."""
    last, share = list(few.parameters)[-1], 1.0
    if peer.last_only:
        expected = {last: expected[last]}
        share = few.parameters[last].numel() / sum(p.numel() for p in few.parameters.values())
    try:
        with bounded_memory(case.device):
            step = peer.prepare(few)
            figures = Runner(few, step, quantity.tally, path).figures(1 if peer.alone else 2)
    except Exception as error:
        return _failure(error)
    runner = Runner(case, step, quantity.tally, path, share)
    fault = _fault(figures, expected, quantity.tolerance)
    return fault or Entrant(runner, [1] if peer.alone else ladder(len(case)))


def _checked(quantity, peers, few, case, path):
    """A cell with the verdicts, and the peers that passed. This also warms everyone up."""
    expected, cell, entrants = quantity.reference(few), Cell(len(case)), {}
    cell.wrong = _fault(quantity.figures(few, path), expected, quantity.tolerance)
    for name, peer in peers.items():
        outcome = _entrant(peer, quantity, few, expected, case, path)
        (entrants if isinstance(outcome, Entrant) else cell.rejected)[name] = outcome
    return cell, entrants


def _finalists(cell, entrants):
    """The fastest peer and any close second. The rest are entered in the cell."""
    race(entrants.values())
    ranked, finalists = sorted(entrants.items(), key=lambda pair: pair[1].seconds), {}
    for name, entrant in ranked:
        if not entrant.timings:
            cell.rejected[name] = _failure(entrant.failure)
        elif len(finalists) < 2 and entrant.seconds <= _CLOSE * ranked[0][1].seconds:
            finalists[name] = entrant
        else:
            cell.others[name] = Standing(entrant.seconds, entrant.size, entrant.size)
    return finalists


def _ours(quantity, case, path):
    path.unlink(missing_ok=True)
    gc.collect()
    return seconds(partial(quantity.call, case.problem, path), case.device)


def measured(quantity, peers, few, case, batch, path, repeats, patience=float("inf")):
    """Check on the samples of `few`, and time on those of `case`, which has the same weights.

    Args:
        batch: The plain pass's batch size.
        path: A `.npy` file that anyone may write.
        patience: The seconds after which no further round of timings starts.
    """
    cell, entrants = _checked(quantity, peers, few, case, path)
    finalists = _finalists(cell, entrants)
    del entrants
    plain = Entrant(Runner(case, plain_pass(case), None, path), [min(batch, len(case))])
    plain.climb()
    timed = {}

    def timer(name, entrant, budget):
        timing = entrant.runner.timing(entrant.size, entrant.batches_in(budget))
        timed[name] = timing.timed
        return timing.seconds

    timers = {name: partial(timer, name, e, _PEER_SECONDS) for name, e in finalists.items()}
    timers["plain"] = partial(timer, "plain", plain, _PLAIN_SECONDS)
    timers["gradcli"] = partial(_ours, quantity, case, path)
    times = interleaved(timers, repeats, patience)
    cell.ours, cell.plain = times["gradcli"], times["plain"]
    cell.finalists = {n: Standing(times[n], e.size, timed[n]) for n, e in finalists.items()}
    return cell
