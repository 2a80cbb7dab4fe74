"""Keeping the state of a run with `--out`, for `--resume`."""

import json
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradcli import ranks
from gradcli.record import record_text

if TYPE_CHECKING:
    from gradcli.loading.problem import Problem


@contextmanager
def journalled(
    problem: "Problem",
    command: str,
    arguments: Mapping[str, Any],
    inputs: Iterable[Path],
    out: Path,
    resume: bool,
) -> Iterator[None]:
    """Keep the block's state beside `out`, until it ends well. With `resume`, start from there."""
    from gradcli.engine.journal import Journal  # imports torch

    record = json.loads(record_text(problem, command, arguments))
    record["options"].pop("memory")
    facts = {
        "the command": command,
        "the recipe": json.dumps(record["recipe"]),
        "the options": json.dumps(record["options"]),
        **{name: record["versions"][name] for name in ("gradcli", "torch")},
        "the number of ranks": str(ranks.size()),
    }
    place = out.resolve()
    folder = place.with_name(f".{place.name}.resume{ranks.rank() or ''}")
    journal = problem.journal = Journal(folder, problem, facts, lambda: {*inputs, *_own_code()})
    if resume:
        journal.resume()
        problem.notes.append(
            "The run went on from its saved state."
            if journal.saved
            else f"No state was saved for {out}, so the run began at the start."
        )
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if journal.saved:
            interrupt.add_note("Run the same command with --resume to go on.")
        raise
    journal.discard()


def _own_code() -> Iterator[Path]:
    """The source files that have been imported from outside Python and its installed packages."""
    installed = tuple(sysconfig.get_paths()[place] for place in ("stdlib", "purelib", "platlib"))
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and not file.startswith(installed):
            yield Path(file)
