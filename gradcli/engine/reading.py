"""Reading the next batch while a GPU works on this one."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import RLock
from typing import Any, Self

import numpy as np

from gradcli.loading.samples import Samples


class Reader:
    """Reads samples; with `ahead`, the batch after the present one in a thread.

    Attributes:
        generators: Held by whoever draws from the global random generators. Reading and forward
            passes both seed them, so reading overlaps only the rest of a batch's work.
    """

    def __init__(self, samples: Samples, seed: int, ahead: bool) -> None:
        self._samples, self._seed = samples, seed
        self._thread = ThreadPoolExecutor(1) if ahead else None
        self._expected: list[list[int]] = []
        self._ready: tuple[list[int], Future[list[Any]]] | None = None
        self._due: list[int] | None = None
        self.generators = RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread is not None:
            self._thread.shutdown(cancel_futures=True)

    def expect(self, batches: Sequence[np.ndarray]) -> None:
        """Name the batch that is about to be read, and the one after it if there is one."""
        if self._thread is not None:
            self._expected = [batch.tolist() for batch in batches]

    def read(self, positions: list[int]) -> list[Any]:
        if self._expected[:1] == [positions] and len(self._expected) > 1:
            self._due = self._expected.pop()
        if self._ready is not None and self._ready[0] == positions:
            future, self._ready = self._ready[1], None
            return future.result()
        return self._read(positions)

    def read_ahead(self) -> None:
        """Start on the next batch, now that the present one's forward pass is done."""
        if self._thread is not None and self._due is not None:
            self._ready, self._due = (self._due, self._thread.submit(self._read, self._due)), None

    def _read(self, positions: list[int]) -> list[Any]:
        with self.generators:
            return self._samples.read(positions, self._seed)
