"""Finding the samples whose loss or gradient is not finite, which no aggregate may swallow."""

from typing import NoReturn

import numpy as np

from gradcli.engine.engine import Engine
from gradcli.errors import RunError, counted, listing


def nonfinite_note(
    engine: Engine,
    positions: list[int],
    consequence: str | None = None,
    what: str = "loss or gradient",
) -> list[str]:
    """The note on samples that are not finite, for an aggregate that cannot include them.

    Unless the user allowed leaving them out, or the `consequence` is given, the run stops.
    """
    if not positions:
        return []
    named = (
        f"The {what} is not finite for {counted(len(positions), 'sample')}: "
        f"{listing(sorted(positions), 20)}."
    )
    if engine.session.settings.skip_nonfinite:
        consequence = "They are left out of every mean."
    if consequence is None:
        raise RunError(
            f"{named} Look at them with sample-grads, or leave them out with --skip-nonfinite."
        )
    return [f"{named} {consequence}"]


def require_some(count: int) -> None:
    """Stop if skipping has left nothing to average."""
    if not count:
        raise RunError("No sample has a finite loss and gradient. Check the weights and inputs.")


def finite_positions(engine: Engine) -> tuple[np.ndarray, list[str]]:
    """The samples to use, with a note on any left out. Under `skip_nonfinite` this takes a pass."""
    positions, skipped = engine.usable()
    require_some(len(positions))
    return positions, nonfinite_note(engine, skipped)


def stop_on_nonfinite(engine: Engine, positions: np.ndarray, subject: str) -> NoReturn:
    """End a run whose result is not finite, naming the samples at fault if there are any."""
    nonfinite_note(engine, engine.nonfinite(positions))
    raise RunError(
        f"{subject} not finite, although each sample's loss and gradient is. "
        "Look for an overflow or a singular point, or try --dtype float64."
    )
