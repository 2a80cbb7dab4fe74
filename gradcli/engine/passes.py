"""Passes over the data: dealt out among the ranks, saved as they go, and merged at their end.

Unit k of a pass goes to rank k mod N. The units are those that one process would use, so dropout,
interacting samples and seeded estimates come out the same on any number of ranks.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradcli import ranks
from gradcli.digests import digest
from gradcli.engine.session import Session
from gradcli.engine.tally import State, Tallies, clear_sums, held_by, merge, restore


class Passes:
    """Runs the passes of one attempt at an analysis.

    Args:
        findings: Gives what the engine has learned of the model, which every pass carries along.
    """

    def __init__(self, session: Session, findings: Callable[[], Tallies]) -> None:
        self._session, self._findings = session, findings
        self._repeats: Counter[Any] = Counter()
        self._report: Callable[[int], None] | None = None

    def advance(self, samples: int) -> None:
        """Show that so many more samples of the present unit are done."""
        if self._report is not None:
            self._report(samples)

    def fold(
        self,
        stage: str,
        units: Sequence[np.ndarray],
        tallies: Tallies,
        work: Callable[[int], None],
        given: Any,
    ) -> None:
        """Have `work(k)` add each unit of samples to `tallies`, on whichever rank and in any run.

        A pass that starts inside another belongs to one of its units, and stays on this rank.
        `given` is whatever else the result depends on that an earlier run might not reproduce.
        """
        if self._report is not None:
            for number in range(len(units)):
                work(number)
            return
        key: tuple[Any, ...] = ()
        if self._session.journal is not None:
            key = (stage, digest(units), digest(np.array(list(map(len, units)))), digest(given))
            self._repeats[key] += 1
            key = (*key, self._repeats[key])
        everything = {"own": tallies, "findings": self._findings()}
        with ranks.together():
            if not ranks.leads():
                clear_sums(tallies)
            try:
                self._own_share(stage, units, everything, work, key)
            finally:
                self._report = None
            if ranks.size() > 1:
                merge(everything, stage, self._session.device)

    def _own_share(
        self,
        stage: str,
        units: Sequence[np.ndarray],
        tallies: Tallies,
        work: Callable[[int], None],
        key: Any,
    ) -> None:
        journal, progress = self._session.journal, self._session.settings.progress
        own = range(ranks.rank(), len(units), ranks.size())
        ends = np.cumsum([0, *(len(units[number]) for number in own)]).tolist()
        total, finished = sum(map(len, units)), 0
        if journal is not None and (saved := journal.load(key)) is not None:
            finished, held = saved
            restore(tallies, held)
        done = ends[finished]

        def report(samples: int) -> None:
            nonlocal done
            done = min(done + samples, ends[min(finished + 1, len(own))])
            if progress is not None:
                progress(stage, total * done // max(1, ends[-1]), total)

        def state() -> tuple[int, State]:
            return finished, held_by(tallies)

        self._report, since = report, time.monotonic()
        report(0)
        while finished < len(own):
            ranks.stop_if_another_failed()
            self._session.reader.expect([units[k] for k in own[finished : finished + 2]])
            work(own[finished])
            report(total)
            finished += 1
            if journal is not None and journal.offer(
                key,
                state,
                time.monotonic() - since,
                last=finished == len(own),
            ):
                since = time.monotonic()
