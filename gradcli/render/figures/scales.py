"""An axis for any numbers: tiny, huge, zero, negative or not finite."""

import math
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axis import Axis
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator

Kind = Literal["auto", "linear"]

_LOGARITHMIC_FROM = 30
_LARGEST = 1e300  # matplotlib's margins overflow near the end of float64


def numbers(values: Any) -> np.ndarray:
    """`values` as float64, with NaN for whatever is undefined or not finite."""
    array = pd.Series(values).to_numpy(dtype=float, na_value=np.nan)
    return np.where(np.isfinite(array), array.clip(-_LARGEST, _LARGEST), np.nan)


def short(value: float) -> str:
    """Such as 0.25, 1,000 or 1e-6."""
    if value == 0 or 1e-4 <= abs(value) < 1e6:
        return f"{value + 0.0:,.6g}"
    mantissa, exponent = f"{value:.4e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


class Scale:
    """Linear, or logarithmic in the magnitude where the values span over a decade and a half.

    Matplotlib's own logarithmic axis drops zeros and negative values. Here zero has a tick of its
    own, a little apart from the smallest magnitude, and negative values lie beyond it.
    """

    def __init__(self, values: Any, kind: Kind = "auto") -> None:
        array = numbers(values)
        sizes = np.abs(array[~np.isnan(array) & (array != 0)])
        wide = sizes.size > 0 and sizes.max() / _LOGARITHMIC_FROM > sizes.min()
        self.logarithmic = kind == "auto" and wide
        if self.logarithmic:
            low, high = math.floor(np.log10(sizes.min())), math.ceil(np.log10(sizes.max()))
            most = 4 if (array < 0).any() else 7
            self._decades = range(high, low - 1, -math.ceil((high - low) / most))
            self._origin = low + self._decades.step

    def __call__(self, values: Any) -> np.ndarray:
        """Where `values` go on the axis."""
        array = numbers(values)
        if not self.logarithmic:
            return array
        logs = np.log10(np.abs(array), out=np.zeros_like(array), where=array != 0)
        return np.sign(array) * np.maximum(logs - self._origin, 0)

    def mark(self, axis: Axis, name: str) -> None:
        """Give `axis` this scale's ticks, and a label."""
        if not self.logarithmic:
            axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
            axis.set_major_formatter(FuncFormatter(lambda value, _: short(value)))
            axis.set_label_text(name)
            return
        multiples = (1, 3) if len(self._decades) < 5 and self._decades.step == -1 else (1,)
        sizes = [float(f"{m}e{decade}") for decade in self._decades for m in multiples]
        values = sorted({0.0, *sizes, *(-size for size in sizes)})
        names = dict(zip(self(values).tolist(), map(short, values)))
        axis.set_major_locator(FixedLocator(list(names)))
        axis.set_major_formatter(FuncFormatter(lambda place, _: names.get(place, "")))
        axis.set_label_text(f"{name} (log scale)")
