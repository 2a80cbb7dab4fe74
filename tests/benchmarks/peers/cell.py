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
from tests.benchmarks.timing import interleaved, product_seconds, seconds

_PEER_SECONDS, _PLAIN_SECONDS = 0.7, 0.25
_CLOSE = 1.15


class Standing(NamedTuple):
    """A peer's time for all samples at its best batch `size`, maybe `scaled` from fewer."""

    seconds: float
    size: int
    scaled: bool


@dataclass
class Cell:
    """
    Attributes:
        products: The part of gradcli's time that is in products and convolutions.
        wrong: How gradcli differs from the reference, if it does.
        finalists: The peers that were timed in turn with gradcli.
        others: The slower peers, with their times from the search.
        rejected: Why each of the remaining peers does not count.
    """

    samples: int
    ours: float = 0.0
    plain: float = 0.0
    products: float = 0.0
    wrong: str | None = None
    finalists: dict[str, Standing] = field(default_factory=dict)
    others: dict[str, Standing] = field(default_factory=dict)
    rejected: dict[str, str] = field(default_factory=dict)

    @property
    def fastest(self):
        return min(self.finalists, key=self.finalists.get, default=None)

    @property
    def best(self):
        return self.finalists[self.fastest]

    @property
    def ratio(self):
        """The speed-up over the fastest peer; None where there is nothing right to compare."""
        if self.wrong or not self.finalists:
            return None
        return self.best.seconds / self.ours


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


def _ours(quantity, case, path, clock=seconds):
    path.unlink(missing_ok=True)
    gc.collect()
    return clock(partial(quantity.call, case.problem, path), case.device)


def _in_turn(entrants, timers, rounds):
    """The entrants' standings, and the times from the other `timers`, from interleaved runs."""
    scaled = {}

    def timer(name):
        timing = entrants[name].timing(_PEER_SECONDS)
        scaled[name] = timing.scaled
        return timing.seconds

    times = interleaved({name: partial(timer, name) for name in entrants} | timers, *rounds)
    return {n: Standing(times.pop(n), e.size, scaled[n]) for n, e in entrants.items()}, times


def measured(quantity, peers, few, case, batch, path, repeats, patience=float("inf")):
    """Check on the samples of `few`, and time on those of `case`, which has the same weights.

    Args:
        batch: The plain pass's batch size.
        path: A `.npy` file that anyone may write.
        patience: The seconds after which no further round of timings starts.
    """
    cell, entrants = _checked(quantity, peers, few, case, path)
    race(entrants.values())
    cell.rejected |= {name: _failure(e.failure) for name, e in entrants.items() if not e.timings}
    ranked = sorted(entrants.keys() - cell.rejected.keys(), key=lambda name: entrants[name].seconds)
    plain = Entrant(Runner(case, plain_pass(case), None, path), [min(batch, len(case))])
    plain.climb()
    timers = {
        "plain": lambda: plain.timing(_PLAIN_SECONDS).seconds,
        "gradcli": partial(_ours, quantity, case, path),
    }
    close = sum(entrants[n].seconds <= _CLOSE * entrants[ranked[0]].seconds for n in ranked[:2])
    # The search is noisy: where the next peer's time beats the finalists' own, it joins them.
    for count in range(close, len(ranked) + 1):
        finalists = {name: entrants[name] for name in ranked[:count]}
        cell.finalists, times = _in_turn(finalists, timers, (repeats, patience))
        if count == len(ranked) or entrants[ranked[count]].seconds >= cell.best.seconds:
            break
    cell.ours, cell.plain = times["gradcli"], times["plain"]
    cell.products = min(cell.ours, _ours(quantity, case, path, product_seconds))
    for name in ranked[count:]:
        size = entrants[name].size
        cell.others[name] = Standing(
            entrants[name].seconds, size, entrants[name].timings[size].scaled
        )
    return cell
