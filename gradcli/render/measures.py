"""What a table's columns mean to a reader: which to follow, and which tell its rows apart."""

import numpy as np
import pandas as pd

from gradcli.result import Result

# For each analysis, the first of these that its table has.
_MEASURES = {
    "sample-grads": ("grad_norm", "cosine"),
    "variance": ("variance", "fraction"),
    "grads": ("grad_norm",),
    "check": ("error",),
    "hessian-diag": ("trace",),
    "jacobian": ("spectral_norm", "mean_abs"),
    "spectrum": ("eigenvalue",),
    "buckets": ("norm", "sigma"),
    "quantize": ("inflation", "level"),
    "tract": ("speedup", "cosine", "eigenvalue"),
    "implicit": ("relative_error",),
}
_KEYS = {"sample", "name", "layer", "group", "output", "feature", "draw", "bucket", "index"}
_KEYS |= {"clip", "snr_low", "snr_high", "scheme", "bits", "bucket_size", "lambda"}
_KEYS |= {"solver", "steps", "tau"}


def measure_of(result: Result) -> str | None:
    """The column that answers the analysis's question."""
    if "noise_scale_low" in result.table:
        return "noise_scale"
    names = (*_MEASURES.get(result.analysis, ()), result.rank_by)
    return next((name for name in names if name in result.table), None)


def keys_of(table: pd.DataFrame) -> list[str]:
    """The columns that tell one checkpoint's rows apart."""
    keys = _KEYS | ({"method"} if "solver" in table else set())
    return [name for name in table if name in keys]


def floats(column: pd.Series) -> np.ndarray:
    """The column's values, with NaN for what is undefined."""
    return column.to_numpy(dtype=float, na_value=np.nan)
