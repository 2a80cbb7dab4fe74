"""Writing a file whole or not at all."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gradcli import ranks
from gradcli.errors import InputError, RunError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch file that takes the place of `path` only if the block ends well.

    A path that cannot be written is refused on entry, before any work is spent on it.
    """
    try:
        with scratch_beside(path) as scratch:
            yield scratch
            scratch.replace(path.resolve())
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise unwritten(path, error) from None
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"{path} was not written.")
        raise


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a file in the folder of `path` that lasts until the block ends."""
    scratch = _scratch(path)
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


def unwritten(place: Path | str, error: OSError) -> RunError:
    """The error for a result that could not be written out."""
    cause = os.strerror(error.errno) if error.errno else error
    return RunError(f"{place}: could not write the result ({cause}).")


def check_writable(path: Path) -> None:
    """Refuse a path that `replacing` would refuse. Under torchrun, only rank 0 writes."""
    if ranks.leads():
        _scratch(path).unlink()


def check_distinct(outputs: Iterable[tuple[str, Path]], inputs: Iterable[Path]) -> None:
    """Refuse outputs, each given with its option, that would replace an input or one another."""
    taken = {_identity(path): "is an input of this run" for path in inputs}
    for option, path in outputs:
        if (identity := _identity(path)) in taken:
            raise InputError(f"{option} {path}: this file {taken[identity]}. Choose another name.")
        taken[identity] = f"is also written by {option}"


def _identity(path: Path) -> tuple[int, int] | str:
    if not os.path.exists(path):
        return os.path.realpath(path)
    status = path.stat()
    return status.st_dev, status.st_ino


def _scratch(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        raise InputError(f"{path}: this is not a regular file. Give the name of a file to write.")
    scratch = target.with_name(f".{target.stem}.{os.getpid()}-{ranks.rank()}.partial{path.suffix}")
    try:
        scratch.touch()
    except OSError as error:
        raise InputError(
            f"{path}: cannot write here ({error.strerror}). "
            "Create the folder or choose another place."
        ) from None
    return scratch
