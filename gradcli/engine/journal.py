"""`--resume`: the saved state of a run's passes, and the evidence that it still applies.

Passes repeat exactly, so the journal is only a cache: one that is missing from it is done again.
Each rank keeps a folder of its own.
"""

import hashlib
import os
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gradcli.digests import digest, file_digest
from gradcli.errors import InputError
from gradcli.files import replacing
from gradcli.loading.problem import Problem
from gradcli.loading.samples import Samples

# A pass is saved once it has run this long since its last save, or at its end if it took this long.
SECONDS_BETWEEN_SAVES = 1.0
_SECONDS_OF_A_WHOLE_PASS = 0.2
# Saving takes at most this share of a run's time, and of the free disk.
_SHARE_OF_TIME, _SHARE_OF_DISK = 0.03, 0.25
_BYTES_PER_SECOND = 1e9


def samples_digest(samples: Samples, positions: list[int], items: list[Any]) -> int:
    """Of what was read. A source that is held in memory reads only the positions."""
    in_memory = all(isinstance(item, int) for item in items)
    return digest(samples.collate(items) if in_memory else items, digest(np.array(positions)))


class Journal:
    """Keeps a run's state in `folder`.

    Args:
        problem: What the run analyses.
        facts: What else decides its result, as text, under the names to show if one changes.
        files: Gives the files that it depends on.

    Attributes:
        saved: Whether the folder holds state of this run.
    """

    def __init__(
        self,
        folder: Path,
        problem: Problem,
        facts: Mapping[str, str],
        files: Callable[[], Iterable[Path]],
    ) -> None:
        self._folder, self._problem, self._files = folder, problem, files
        weights = str(digest([*problem.model.parameters(), *problem.model.buffers()]))
        facts = {**facts, "the weights": weights, "the data": str(len(problem.samples))}
        self._record: dict[str, Any] = {"facts": facts, "reads": [], "kept": {}}
        self._seen = np.zeros(len(problem.samples), bool)
        self._analyses: Counter[int] = Counter()
        self._open: list[Path] = []
        self._scope: tuple[int, int] = (0, 0)
        self._seconds_per_byte = 1 / _BYTES_PER_SECOND
        self._sizes: dict[Path, int] = {}
        self.saved = False

    def resume(self) -> None:
        """Take up the state in the folder, if there is any, or refuse it as out of date."""
        record = _read(self._folder / "record")
        if record is None:
            return
        samples, seed = self._problem.samples, self._problem.settings.seed

        def changes() -> Iterator[str]:
            facts = self._record["facts"]
            yield from (name for name in facts if facts[name] != record["facts"].get(name))
            yield from (path for path, d in record["files"].items() if file_digest(Path(path)) != d)
            for positions, known in record["reads"]:
                listed = positions.tolist()
                if samples_digest(samples, listed, samples.read(listed, seed)) != known:
                    yield "the data"
                self._seen[positions] = True

        if (change := next(changes(), None)) is not None:
            raise InputError(
                f"--resume: the saved state no longer applies, after a change to {change}. "
                "Undo the change, or leave out --resume to start again."
            )
        self._record, self.saved = record, True
        self._sizes = {path: path.stat().st_size for path in self._folder.iterdir()}

    def begin(self, weights: int) -> None:
        """Tell the passes of the next analysis from those of others, also at other checkpoints."""
        self._analyses[weights] += 1
        self._scope = weights, self._analyses[weights]

    def saw(self, positions: list[int], items: list[Any]) -> None:
        """Note what was read, the first time that each sample is."""
        if not self._seen[positions].all():
            self._seen[positions] = True
            known = samples_digest(self._problem.samples, positions, items)
            self._record["reads"].append((np.array(positions), known))

    def _path(self, key: Any) -> Path:
        return (
            self._folder / hashlib.sha256(repr((self._scope, self._open, key)).encode()).hexdigest()
        )

    def load(self, key: Any) -> Any:
        """What was last saved under `key`, or None."""
        return _read(self._path(key)) if self.saved else None

    def offer(self, key: Any, state: Callable[[], Any], seconds: float, last: bool) -> bool:
        """Save a pass's state, if that is worth the `seconds` of work since its last save."""
        if seconds < (_SECONDS_OF_A_WHOLE_PASS if last else SECONDS_BETWEEN_SAVES):
            return False
        value, path = state(), self._path(key)
        size = 1_000_000 + sum(getattr(leaf, "nbytes", 8) for leaf in tree_leaves(value))
        if size * self._seconds_per_byte > _SHARE_OF_TIME * seconds:
            return False
        start = time.monotonic()
        with suppress(OSError, InputError):  # a run is worth more than its journal
            used = sum(self._sizes.values())
            if size + used > _SHARE_OF_DISK * (shutil.disk_usage(self._folder.parent).free + used):
                return False
            if not self.saved:
                self.discard()
                self._folder.mkdir()
                self._record["files"] = {str(file): file_digest(file) for file in self._files()}
                start = time.monotonic()
            for kept in self._open:
                with kept.open("r+b") as file:
                    os.fsync(file.fileno())
            _write(self._folder / "record", self._record)
            _write(path, value)
            self._sizes[path], self.saved = size, True
            self._seconds_per_byte = (time.monotonic() - start) / size
        return True

    @contextmanager
    def keeping(self, destination: Path) -> Iterator[Path]:
        """A scratch file for rows that passes write, which lasts as long as their saved state."""
        kept, name = self._record["kept"], str(destination.resolve())
        if not os.path.exists(kept.get(name, "")):
            scratch = f".{destination.name}.{secrets.token_hex(4)}.partial"
            kept[name] = str(Path(name).with_name(scratch))
        self._open.append(Path(kept[name]))
        try:
            yield self._open[-1]
        finally:
            path = self._open.pop()
            if not self.saved:
                path.unlink(missing_ok=True)

    def discard(self) -> None:
        """Remove what this run or an earlier one has saved."""
        record = _read(self._folder / "record")
        for name, path in record["kept"].items() if record else ():
            if Path(path).match(".*.partial") and Path(path).parent == Path(name).parent:
                Path(path).unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)
        self.saved = False


def _write(path: Path, value: Any) -> None:
    """Arrays go as tensors in a one-item set, so that the file loads without running any code."""
    plain = tree_map_only(np.generic, np.generic.item, value)
    plain = tree_map_only(np.ndarray, lambda array: {torch.from_numpy(array)}, plain)
    with replacing(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save(plain, file)
        except RuntimeError as error:
            raise OSError from error
        file.flush()
        os.fsync(file.fileno())


def _read(path: Path) -> Any:
    def array(value: set[Any]) -> Any:
        first = next(iter(value), None)
        return first.numpy() if isinstance(first, Tensor) else value

    if not path.is_file():
        return None
    try:
        return tree_map_only(set, array, torch.load(path, weights_only=True))
    except Exception:  # damaged, so the work is done again
        return None
