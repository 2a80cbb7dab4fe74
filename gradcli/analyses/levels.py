"""Quantization levels on [0, 1], the variance that rounding to them adds, and fitting them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradcli.engine.chunks import step_for
from gradcli.engine.tally import Tally
from gradcli.vectors import Norm, cut, scaled

FINE_EDGES = np.append(0, np.exp2(np.linspace(-40, 0, 40 * 128 + 1)))
"""The bins on which levels are fitted, each 0.5% wide."""

_SWEEPS = 100


class Magnitudes(Tally):
    """A histogram of |v|/c over buckets v with scale c, each entry weighted by c².

    Each bin keeps Σc², Σc²d and Σc²d², where d is an entry's distance from the bin's lower edge.
    The rounding variance is quadratic between levels, so it follows exactly from these sums for
    any levels that are among the edges. The last bin holds the entries that equal 1.
    """

    SUMS = ("_sums", "_entries")

    def __init__(self, edges: np.ndarray, size: int, norm: Norm, device: torch.device) -> None:
        self.edges, self._size, self._norm = edges, size, norm
        self._edges = torch.tensor(edges, dtype=torch.float64, device=device)
        self._sums = self._edges.new_zeros(3, len(edges))
        self._entries = 0

    def add(self, vectors: Tensor) -> None:
        """Take in (draws, length)."""
        self._entries += vectors.numel()
        most = step_for(4 * self._size * len(vectors), vectors.device, cached=True)
        for block in cut(vectors, self._size, most):
            values, scales = scaled(block.double(), self._norm)
            terms = scales.square()[..., None].expand_as(values).flatten()
            magnitudes = values.abs_().flatten()
            bins = torch.bucketize(magnitudes, self._edges[1:], right=True)
            distances = magnitudes.sub_(self._edges[bins])
            self._sums[0].index_add_(0, bins, terms)
            self._sums[1].index_add_(0, bins, terms * distances)
            self._sums[2].index_add_(0, bins, distances.square_().mul_(terms))

    def allow_for_larger(self) -> None:
        """Spread one more entry's weight above the largest seen, with a density of r⁻⁴.

        As many new entries again will exceed it about once. Levels fitted without this leave one
        wide gap up to 1, which at 8 bits can cost more than all the others.
        """
        weight = self.sums()[0]
        if weight[1:].any():
            above = np.flatnonzero(weight)[-1] + 1
            shares = -np.diff((self.edges[above - 1] / self.edges[above:]) ** 3)
            extra = torch.tensor(shares * weight.sum() / self._entries, device=self._sums.device)
            self._sums[0, above:-1] += extra

    def sums(self) -> np.ndarray:
        return self._sums.cpu().numpy()

    def squares(self) -> float:
        """Σ‖v‖² of all that was taken in."""
        weight, first, second = self.sums()
        return float((self.edges**2 * weight + 2 * self.edges * first + second).sum())

    def variance(self, levels: np.ndarray) -> float:
        """Σc²(b − r)(r − a), for the levels a ≤ r ≤ b around each entry r."""
        edges, (weight, first, second) = self.edges[:-1], self.sums()[:, :-1]
        upper = np.searchsorted(levels, edges, "right")
        above, below = levels[upper] - edges, edges - levels[upper - 1]
        return float((above * below * weight + (above - below) * first - second).clip(0).sum())


def _even(steps: int) -> np.ndarray:
    return np.linspace(0, 1, steps + 1)


def _geometric(steps: int, ratio: float = 0.5) -> np.ndarray:
    with np.errstate(under="ignore"):
        return np.append(0, ratio ** np.arange(steps - 1, -1, -1.0))


def _fitted_geometric(steps: int, seen: Magnitudes) -> np.ndarray:
    """AMQ. The cost can have several minima in p, so a grid is searched and then narrowed."""
    low, high = math.log(1e-2 / steps), math.log(min(30, 700 / steps))  # of −ln p
    for points in (65, 17, 17):
        grid = np.linspace(low, high, points)
        tried = [_geometric(steps, math.exp(-math.exp(x))) for x in grid]
        best = int(np.argmin([seen.variance(levels) for levels in tried]))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, points - 1)]
    return min(tried[best], _geometric(steps), key=seen.variance)


def _fitted_freely(steps: int, seen: Magnitudes) -> np.ndarray:
    """ALQ. Sweeps only find a local minimum, so they start from several places."""
    edges, mass = seen.edges, seen.sums()[0, :-1]
    if not mass.any():
        return _even(steps)
    mass = mass / mass.sum()
    # Many levels are best spaced with a density of the cube root of the entries' own.
    spacing = np.append(0, np.cumsum(np.cbrt(mass * np.diff(edges) ** 2)))
    by_density = np.interp(_even(steps) * spacing[-1], spacing, edges)
    by_density[[0, -1]] = 0, 1
    starts = _even(steps), _fitted_geometric(steps, seen), by_density
    return min(*starts, *(_swept(start, edges, mass) for start in starts), key=seen.variance)


def _swept(start: np.ndarray, edges: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Move each inner level to its best place between its neighbours a and b, in turns.

    That place has F(ℓ) = F(b) − ∫(r − a)/(b − a) dF, which by parts is the mean of F on [a, b].
    F is linear within a bin, and is held as 1 − F to keep the digits of the thin upper tail.
    """
    tail = np.append(np.cumsum(mass[::-1])[::-1], 0)
    areas = np.append(np.cumsum(((tail[1:] + tail[:-1]) / 2 * np.diff(edges))[::-1])[::-1], 0)

    def area_above(points: np.ndarray) -> np.ndarray:
        upper = np.searchsorted(edges, points)
        heights = np.interp(points, edges, tail) + tail[upper]
        return areas[upper] + heights / 2 * (edges[upper] - points)

    levels = start.copy()
    for turn in range(2 * _SWEEPS):
        moved = np.arange(1 + turn % 2, len(levels) - 1, 2)
        moved = moved[levels[moved + 1] > levels[moved - 1]]
        a, b = levels[moved - 1], levels[moved + 1]
        mean = (area_above(a) - area_above(b)) / (b - a)
        levels[moved] = np.interp(mean, tail[::-1], edges[::-1]).clip(a, b)
    return levels


class Scheme(NamedTuple):
    """A bucket's scale, and either `fixed` levels or a way to `fit` them, given s."""

    norm: Norm
    fixed: Callable[[int], np.ndarray] | None = None
    fit: Callable[[int, Magnitudes], np.ndarray] | None = None
    only_bits: int | None = None

    def levels(self, bits: int, seen: Magnitudes | None) -> np.ndarray:
        """The s + 1 ascending levels on the magnitude, with s = 2^(bits − 1) − 1."""
        steps = 2 ** (bits - 1) - 1
        if self.fixed is not None:
            return self.fixed(steps)
        assert self.fit is not None and seen is not None
        return self.fit(steps, seen)


SCHEMES = {
    "qsgd": Scheme("l2", fixed=_even),
    "qsgd-max": Scheme("max", fixed=_even),
    "nuqsgd": Scheme("l2", fixed=_geometric),
    "terngrad": Scheme("max", fixed=_even, only_bits=2),
    "amq": Scheme("l2", fit=_fitted_geometric),
    "alq": Scheme("l2", fit=_fitted_freely),
}
