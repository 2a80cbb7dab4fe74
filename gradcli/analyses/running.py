"""What every analysis shares: opening the engine, and saying how the run went."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradcli import ranks
from gradcli.engine.batches import out_of_memory
from gradcli.engine.behaviour import Behaviour, Restart
from gradcli.engine.engine import Engine
from gradcli.engine.memory import is_out_of_memory
from gradcli.engine.session import Session
from gradcli.errors import InputError, counted, listing
from gradcli.loading.problem import Options, Problem, Settings
from gradcli.result import Result


def analyse(
    problem: Problem,
    options: Options,
    body: Callable[[Engine], Result],
    per_sample: bool = True,
    session_type: Callable[[Problem, Settings, bool], Session] = Session,
) -> Result:
    """Run `body` on an engine for the problem, and add the setup line and the engine's notes.

    `body` runs again from the start if a late batch shows that the samples need other treatment.
    Without `per_sample`, a loss that only exists for a whole batch is accepted.
    """
    if not isinstance(problem, Problem):
        raise InputError(
            f"Expected a Problem, got {type(problem).__name__}. "
            "Make one with gradcli.Problem(model, data, loss) or gradcli.load(recipe)."
        )
    session = session_type(problem, problem.settings.updated(options), per_sample)
    behaviour, most = None, sys.maxsize
    with ranks.together(), session.opened():
        while True:
            try:
                with ranks.together(), _worded(session):
                    engine = _engine(session, behaviour, most, per_sample)
                    result = body(engine)
                break
            except Restart as restart:
                behaviour, most = restart.behaviour, restart.most
                session.keeps_sums &= not restart.centred
    result.setup = _setup(session)
    result.notes = [*problem.notes, *_engine_notes(engine), *result.notes]
    return result


@contextmanager
def _worded(session: Session) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not ranks.is_shared(error):
            raise out_of_memory(session) from None
        raise


def _engine(session: Session, behaviour: Behaviour | None, most: int, per_sample: bool) -> Engine:
    try:
        return Engine(session, behaviour, most, per_sample)
    except Exception as error:
        if is_out_of_memory(error) and most > 2:  # two samples still show whether they interact
            raise Restart(behaviour, 2) from None
        raise


def _setup(session: Session) -> str:
    used, available = len(session.positions), len(session.samples)
    samples = counted(used, "sample") if used == available else f"{used:,} of {available:,} samples"
    dtype = str(session.dtype).removeprefix("torch.")
    mode, loss = session.settings.mode, session.loss.name
    devices = (
        f"{ranks.size()} ranks on {session.device.type}" if ranks.size() > 1 else session.device
    )
    return f"{mode} mode, {loss} loss, {samples}, {devices}, {dtype}"


def _engine_notes(engine: Engine) -> list[str]:
    behaviour, notes = engine.batches.behaviour, engine.session.equilibria.notes()
    if behaviour.interacting:
        notes.append(
            "Samples interact within a batch (as under BatchNorm in training mode), so each "
            f"gradient is that of a sample's loss inside its batch of {engine.batches.largest}. "
            "The result depends on the batch size."
        )
    if behaviour.random:
        notes.append(
            "The forward pass is random (as under dropout), so the result depends on the seed "
            "and the batch size."
        )
    if behaviour.solitary:
        notes.append(
            "Samples were run one at a time, which is slower: together they fail, or padding "
            "changes their result."
        )
    notes += engine.batches.budget.notes()
    if engine.batches.crowded:
        notes.append("Memory ran out, so the batches were made smaller.")
    by_reason = defaultdict(list)
    for name, reason in engine.capture.reasons.items():
        by_reason[reason].append(name)
    notes += [
        f"Computed by the slower loop, because of {reason}: {listing(sorted(names), 4)}."
        for reason, names in by_reason.items()
    ]
    return notes
