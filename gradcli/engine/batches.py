"""Cutting the samples into batches that the model handles as it would each sample alone."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import torch

from gradcli import ranks
from gradcli.engine.behaviour import Behaviour, Restart, examined
from gradcli.engine.failures import Misfit
from gradcli.engine.graph import walk
from gradcli.engine.memory import Budget, Crowded, is_out_of_memory
from gradcli.engine.session import Group, Run, Session
from gradcli.engine.tally import Tally
from gradcli.errors import InputError, RunError
from gradcli.layers.solvers import NotConverged

INTERACTING_BATCH = 32
_LARGEST_BATCH = 1000, 4000
# A large batch repays the memory that it touches only in a pass of this many.
_USES = 6
_PROBE = 3
_PROBE_TOKENS = 256
_HOST_BYTES = 96 << 20, 256 << 20
_NODE_BYTES = 3 << 19
# A batch's peak, in units of its forward pass's results: their gradients, and the checks' too.
_PEAK = 4


class Batches(Tally):
    """Runs the model over the samples, starting with a probe of three that settles how.

    Attributes:
        cap: A limit on the size of planned batches, other than those of samples that interact.
        most: The size of the parts that they are run in, once memory has run out.
        probe: The probe's forward pass, until someone has learned from it or let it go.
        probed: Its samples.
        largest: The size of the largest batch so far.
        crowded: Whether memory has run out.
    """

    MAXIMA = ("largest", "crowded")

    def __init__(self, session: Session, behaviour: Behaviour | None, most: int) -> None:
        self._session = session
        self.budget = Budget(session.device, session.settings.memory)
        self._calls: set[str | float] = set()
        self._padding_checked = False
        self._footprint = 1.0
        self.behaviour = behaviour or Behaviour()
        self.probe: Run | None = None
        self.probed: Group | None = None
        self.largest, self.cap = 0, sys.maxsize
        self.most, self.crowded = most, most < sys.maxsize
        if session.settings.batch_size != 1 and len(session.positions) > 1:
            self._run_probe(known=behaviour is not None)
        if session.device.type == "cuda":
            self._bytes = torch.cuda.get_device_properties(session.device).total_memory // 10
        else:
            # Every batch reads all the weights and walks all the graph, whatever its size.
            weights = sum(parameter.nbytes for parameter in session.model.parameters())
            nodes = len(walk(self.probe.losses.grad_fn)) if self.probe else 0
            lengths, positions = session.samples.lengths, session.positions
            rows = len(positions) if lengths is None else int(lengths[positions].sum())
            for_graph = min(_NODE_BYTES * nodes, self._footprint * rows / _USES)
            wanted = np.clip(max(8 * weights, for_graph), *_HOST_BYTES)
            self._bytes = max(int(wanted), 2 * weights, min(_NODE_BYTES // 4 * nodes, 1 << 29))
        facts = ranks.exchanged("the probe", (self.behaviour, self._bytes, self._footprint))
        self.behaviour, self._bytes, self._footprint = facts[0]
        if self.probe is not None and self.behaviour == Behaviour() and self._all_alone():
            self.probe = self.probed = None  # whose backward passes would be the peak of the run

    def _all_alone(self) -> bool:
        """Whether the samples are so large that each will be a batch."""
        positions = self._session.positions
        if self._session.samples.lengths is not None:
            positions = self._longest_first(positions)
        return all(min(self._size(end), self._fitting(end)) == 1 for end in positions[[0, -1]])

    def _run_probe(self, known: bool) -> None:
        session = self._session
        positions, lengths = session.positions, session.samples.lengths
        if lengths is not None:
            positions = self._longest_first(positions)
            short = int(np.count_nonzero(lengths[positions] <= _PROBE_TOKENS))
            positions = positions[-max(_PROBE, short) :]
        size = session.settings.batch_size
        count = min(_PROBE, len(positions), max(2, self.most), _PROBE if size == "auto" else size)
        # Spread out, so that the probe has several classes and is padded as later batches will be.
        places = np.linspace(0, max(count - 1, 0.75 * (len(positions) - 1)), count).round()
        group = session.read(positions[places.astype(int)].tolist())
        try:
            if self.budget.stated and count > 2 and self._is_too_much(group):
                group, count = group.pick([0, count - 1]), 2
            run = session.forward(group)
        except Exception as error:
            if not _may_work_apart(error) or is_out_of_memory(error):
                raise
            self.behaviour = Behaviour(solitary=True)
            return
        rows = count if lengths is None else count * max(1, lengths[group.positions].max())
        self._footprint = max(1, run.footprint()) / rows
        if not known:
            # A maximum over the batch would leave one sample as it is alone.
            suspects = range(count) if run.watch.volatile else [count - 1]
            self.behaviour = self._examined(run, set(suspects))
        self.probe, self.probed = run, group

    def _is_too_much(self, group: Group) -> bool:
        """Whether the budget cannot hold the probe, going by one of its samples."""
        with suppress(Exception):  # the model may need a batch; any other fault recurs
            each = self._session.forward(group.pick([0])).footprint()
            return self.budget.room() < _PEAK * each * len(group)
        return False

    def _examined(self, run: Run, suspects: set[int]) -> Behaviour:
        if self._session.is_ragged(run.group):
            suspects = suspects | {int(np.argmin(self._session.extents(run.group)))}
            self._padding_checked = True
        self._calls.update(call for call in run.watch.trace if isinstance(call, str))
        behaviour = examined(self._session, run, sorted(suspects))
        if behaviour != Behaviour() and run.watch.converted:
            self._session.converts = False  # which may be all that made the samples differ
            raise Restart(None, self.most)
        return behaviour

    def examine(self, run: Run) -> None:
        """Repeat the forward check on a later batch, and start again if it fails."""
        if self.behaviour == Behaviour() and len(run.group) > 1:
            suspects = np.linspace(0, len(run.group) - 1, 8).round().astype(int)
            behaviour = self._examined(run, set(suspects.tolist()))
            if behaviour != self.behaviour:
                raise Restart(behaviour, self.most)

    def _longest_first(self, positions: np.ndarray) -> np.ndarray:
        lengths = self._session.samples.lengths
        assert lengths is not None
        return positions[np.argsort(-lengths[positions].astype(np.int64), kind="stable")]

    def _size(self, first: int) -> int:
        """The size of a batch that begins with the sample at `first`, its longest."""
        session = self._session
        if self.behaviour.solitary:
            return 1
        if session.settings.batch_size != "auto":
            return session.settings.batch_size
        if self.behaviour.interacting:
            return INTERACTING_BATCH
        largest = np.clip(len(session.positions) // _USES, *_LARGEST_BATCH)
        size = int(np.clip(self._bytes // self._each(first), 1, largest))
        return size - size % (8 if size > 16 else min(2, size))  # to share out among threads

    def _each(self, position: int) -> float:
        """The bytes of one sample's results in a batch in which this one is the longest."""
        lengths = self._session.samples.lengths
        return self._footprint * (1 if lengths is None else max(1, lengths[position]))

    def plan(self, positions: np.ndarray, whole: bool = False) -> list[np.ndarray]:
        """The batches, in the same order in every pass and whatever memory is free.

        With `whole`, the positions are a minibatch, which samples that interact must share.
        """
        if whole and self.behaviour.interacting:
            return [positions]
        if self.behaviour.interacting:
            return self._cut(positions, self._size)
        if self._session.samples.lengths is not None:
            positions = self._longest_first(positions)
        return self._cut(positions, lambda first: min(self._size(first), self.cap))

    def _cut(self, positions: np.ndarray, size: Callable[[int], int]) -> list[np.ndarray]:
        parts, start = [], 0
        while start < len(positions):
            stop = start + max(size(positions[start]), 1 + self.behaviour.sociable)
            if self.behaviour.sociable and stop == len(positions) - 1:
                stop += 1
            parts.append(positions[start:stop])
            start = stop
        return parts

    def _fitting(self, first: int) -> int:
        """How many samples memory allows. A batch size of the user's yields only to a budget."""
        most = self.most
        if self.budget.stated or self._session.settings.batch_size == "auto":
            most = min(most, self.budget.fitting(_PEAK * self._each(first)))
        return most

    def run(self, batch: np.ndarray, add: Callable[[Run], None]) -> None:
        """Hand `add` the forward pass of a planned batch, in parts if it cannot be run whole."""
        for part in [batch] if self.behaviour.interacting else self._cut(batch, self._fitting):
            self.budget.make_way(_PEAK * self._each(part[0]) * len(part))
            groups = [self._session.read(part.tolist())]
            while groups:
                group = groups.pop()
                crowded = len(group) > max(3, self.most) and not self.behaviour.interacting
                parts = _halves(group) if crowded else self._tried(group, add)
                groups += [group.pick(part) for part in reversed(parts)]

    def _tried(self, group: Group, add: Callable[[Run], None]) -> list[Sequence[int]]:
        """Run the group and add it, or else give the parts to try instead."""
        divisible = len(group) > 1 and not self.behaviour.interacting
        run = None
        try:
            run = self._session.forward(group)
            finite = run.losses.isfinite().tolist()
            if divisible and not self.behaviour.sociable and not all(finite):
                # A NaN must not leak into the others' rows, nor hide who owns them.
                parts: list[Sequence[int]] = [[i] for i, fine in enumerate(finite) if not fine]
                return parts + [[i for i, fine in enumerate(finite) if fine]] * any(finite)
            if self._is_new(run):
                self.examine(run)
            add(run)
        except Exception as error:
            if is_out_of_memory(error):
                self._shrink(len(group))
                if run is not None and not isinstance(error, Crowded):
                    raise Restart(self.behaviour, self.most) from None
            elif run is not None or not (divisible and _may_work_apart(error)):
                raise
            return _halves(group)  # to find the sample at fault, or a size that works
        self.largest = max(self.largest, len(group))
        return []

    def _shrink(self, count: int) -> None:
        """Halve the limit on batches, after memory ran out on one of `count` samples."""
        if self.behaviour.interacting:
            raise RunError(
                f"Memory ran out on a batch of {count}. Its samples interact, so halving it would "
                "change the result. Choose a smaller --batch-size or --draw-size."
            ) from None
        if count < 2 * (1 + self.behaviour.sociable):
            raise out_of_memory(self._session) from None
        self.most, self.crowded = min(self.most, (count + 1) // 2), True

    def _is_new(self, run: Run) -> bool:
        """Whether the batch made calls, or had padding, that the forward check has not covered."""
        if self.behaviour != Behaviour():
            return False
        if any(isinstance(call, str) and call not in self._calls for call in run.watch.trace):
            return True
        return not self._padding_checked and self._session.is_ragged(run.group)


def _halves(group: Group) -> list[Sequence[int]]:
    return [range(len(group) // 2), range(len(group) // 2, len(group))]


def out_of_memory(session: Session) -> RunError:
    """The error for when no smaller batch can help."""
    return RunError(
        f"Memory ran out on {session.device}, even with the smallest batch. Narrow --params, "
        "shorten the samples, or use a smaller --dtype."
    )


def _may_work_apart(error: Exception) -> bool:
    """Whether fewer samples at a time could get past the error."""
    return isinstance(error, Misfit) or not isinstance(error, InputError | NotConverged)
