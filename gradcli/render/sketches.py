"""Bars, sparklines and histograms in block characters."""

import numpy as np

_WIDTHS, _HEIGHTS = " ▏▎▍▌▋▊▉█", "▁▂▃▄▅▆▇█"
_WIDEST_LINEAR = 300  # the ratio past which small values would all look alike


def is_logarithmic(values: np.ndarray) -> bool:
    """Whether `values` are drawn on a log scale: none is negative, and they span decades."""
    sizes = values[np.isfinite(values) & (values != 0)]
    return bool(len(sizes) and sizes.min() > 0 and sizes.max() > _WIDEST_LINEAR * sizes.min())


def bars(values: np.ndarray, width: int) -> list[str]:
    """A bar for each of `values`, none of which is negative. One that is not finite has none."""
    eighths = np.ceil(np.nan_to_num(_shares(values)) * 8 * width).astype(int)
    return [("█" * (count // 8) + _WIDTHS[count % 8]).rstrip() for count in eighths]


def sparkline(values: np.ndarray, width: int) -> str:
    """A column per value, or for the largest of each run of them. `?` marks one not finite."""
    runs = np.array_split(_shares(values), min(width, len(values)))
    return "".join(_column(run.max()) for run in runs)


def histogram(
    values: np.ndarray, width: int, weights: np.ndarray | None = None
) -> tuple[str, float, float]:
    """The columns, and the values at their two ends. Only an empty bin is blank.

    On a log scale, zeros count in the first bin.
    """
    finite = np.isfinite(values)
    places = values = values[finite]
    if is_logarithmic(values):
        places = np.log(values.clip(min=values[values > 0].min()))
    places = (places - places.min()) / (np.ptp(places) or 1)
    counts, _ = np.histogram(places, width, weights=None if weights is None else weights[finite])
    columns = "".join(_column(count / counts.max()) if count else " " for count in counts)
    return columns, values.min(), values.max()


def _column(share: float) -> str:
    return "?" if np.isnan(share) else _HEIGHTS[round(share * (len(_HEIGHTS) - 1))]


def _shares(values: np.ndarray) -> np.ndarray:
    """Each value's place from 0 to 1 on a scale that includes zero, or NaN if it is not finite."""
    values = np.where(np.isfinite(values), values, np.nan)
    if is_logarithmic(values):
        floor = np.log(values[values > 0].min()) - 1
        values = np.log(values, where=values > 0, out=values + floor) - floor
    values = values - np.nanmin(values, initial=0)
    return values / (np.nanmax(values, initial=0) or 1)
