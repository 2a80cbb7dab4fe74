"""Turning an exception into a message and an exit code."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import StackSummary, TracebackException
from typing import NoReturn

from gradcli import ranks
from gradcli.errors import InputError, RunError
from gradcli.render.console import PlainConsole, printable

# gradcli and the libraries that it calls itself. A model's library, such as transformers, is
# where a user would look for the fault, so its frames count as theirs.
_OUR_PACKAGES = ("gradcli", "torch", "numpy", "pandas", "pyarrow", "pydantic", "rich", "yaml")


@contextmanager
def exit_on_failure() -> Iterator[None]:
    """End the process if the block raises: 2 for bad input, 130 if interrupted, and else 1."""
    try:
        yield
    except (InputError, RunError) as error:
        _exit(f"Error: {error}", error, 2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt as interrupt:
        _exit("Interrupted.", interrupt, 130)
    except (Exception, SystemExit) as error:  # a script that exits on import has given no result
        if _speaks(error):
            sys.stderr.write(printable(users_traceback(error), keep="\n"))
        sys.exit(1)


def _speaks(error: BaseException) -> bool:
    """Rank 0 speaks for all, unless a rank has an error that it could not pass on."""
    return ranks.leads() or not (ranks.is_shared(error) or isinstance(error, KeyboardInterrupt))


def _exit(message: str, error: BaseException, code: int) -> NoReturn:
    PlainConsole(sys.stderr, quiet=not _speaks(error)).say(
        "\n".join([message, *getattr(error, "__notes__", [])])
    )
    sys.exit(code)


def users_traceback(error: BaseException) -> str:
    """The traceback with only the user's frames, or all of it if the user's code had no part."""
    report = TracebackException.from_exception(error)
    chain = list(_chain(report))
    stacks = [[frame for frame in link.stack if _is_users(frame.filename)] for link in chain]
    if any(stacks) or isinstance(error, SyntaxError):  # which names its file without a frame
        for link, stack in zip(chain, stacks):
            link.stack = StackSummary.from_list(stack)
    return "".join(report.format())


def _chain(report: TracebackException) -> Iterator[TracebackException]:
    yield report
    for earlier in (report.__cause__, report.__context__):
        if earlier is not None:
            yield from _chain(earlier)


def _is_users(filename: str) -> bool:
    path = Path(filename)
    standard = filename.startswith("<frozen") or (
        path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    )
    folders = (sys.modules[name].__path__[0] for name in _OUR_PACKAGES if name in sys.modules)
    return not standard and not any(path.is_relative_to(folder) for folder in folders)
