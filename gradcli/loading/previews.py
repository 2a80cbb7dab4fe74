"""Samples as a person would look at them: a picture, a text, or a few named values."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from gradcli import randomness
from gradcli.loading.items import leaves
from gradcli.loading.samples import Samples

Preview = np.ndarray | str | dict[str, float]
"""Pixels from 0 to 255, as (height, width) or (height, width, 3); text; or values by name."""

_MOST_VALUES = 6
_MOST_IDS = 60
_LEAST_SIDE = 6
_TYPICAL_NUMBERS = 1_000_000
# Of `_likeness`, which is near zero for the columns of a table.
_PICTURE_CORRELATION = 0.2


def previews(
    samples: Samples, positions: Sequence[int], typical: Sequence[int], seed: int
) -> dict[int, Preview]:
    """A preview of each of `positions`. The `typical` samples show what the usual values are."""
    found = {position: samples.original(position) for position in positions}
    shown: dict[int, Preview] = {at: seen for at, seen in found.items() if seen is not None}
    if len(shown) == len(found):
        return shown
    with randomness.preserved():
        usual = dict(_typical_inputs(samples, typical, seed))
        for position in found.keys() - shown.keys():
            own = _main_input(samples, position, seed)
            if isinstance(own, str):
                shown[position] = own
            else:
                alike = [x for at, x in usual.items() if at != position and x.shape == own.shape]
                shown[position] = _numeric(own, alike, samples.features)
    return shown


def _typical_inputs(
    samples: Samples, positions: Sequence[int], seed: int
) -> Iterator[tuple[int, np.ndarray]]:
    room = _TYPICAL_NUMBERS
    for position in positions:
        values = _main_input(samples, position, seed)
        if isinstance(values, str) or (room := room - values.size) < 0:
            return
        yield position, values


def _main_input(samples: Samples, position: int, seed: int) -> np.ndarray | str:
    """The text among a sample's inputs, or else the largest tensor."""
    batch = samples.collate(samples.read([position], seed))
    parts = leaves((batch.args, batch.kwargs.get("input_ids", batch.kwargs)))
    tensors = [part for part in parts if isinstance(part, Tensor) and part.numel()]
    if not tensors or any(isinstance(part, str) for part in parts):
        return " ".join(part for part in parts if isinstance(part, str))
    tensor = max(tensors, key=Tensor.numel).detach().cpu().to_dense()
    tensor = tensor.abs() if tensor.is_complex() else tensor
    return np.atleast_1d(
        (tensor.double() if tensor.is_floating_point() else tensor).numpy().squeeze()
    )


def _numeric(own: np.ndarray, alike: list[np.ndarray], names: Sequence[str] | None) -> Preview:
    if own.ndim == 1 and own.dtype.kind == "i":
        more = " …" if len(own) > _MOST_IDS else ""
        return " ".join(map(str, own[:_MOST_IDS].tolist())) + more
    stack = np.stack([own, *alike]).astype(float)
    finite = np.nan_to_num(stack, nan=0, posinf=0, neginf=0)
    finite /= np.abs(finite).max() or 1  # so that no square overflows
    pictures = _as_pictures(finite)
    return _values(stack[0], finite, names) if pictures is None else _pixels(pictures)


def _as_pictures(stack: np.ndarray) -> np.ndarray | None:
    """The samples as (samples, height, width, channels), if they look like pictures."""
    if stack.ndim == 2:
        layouts = []
        for channels in (1, 3):
            side = math.isqrt(stack.shape[1] // channels)
            if side >= _LEAST_SIDE and channels * side * side == stack.shape[1]:
                layouts.append(stack.reshape(-1, channels, side, side).transpose(0, 2, 3, 1))
                layouts.append(stack.reshape(-1, side, side, channels))
        best = max(layouts, key=_likeness, default=None)
        return best if best is not None and _likeness(best) > _PICTURE_CORRELATION else None
    if stack.ndim == 4 and stack.shape[-1] in (3, 4) and stack.shape[1] not in (3, 4):
        return stack[..., :3]
    planes = stack.reshape(len(stack), -1, *stack.shape[-2:])
    if stack.ndim == 4 and planes.shape[1] in (3, 4):
        return planes[:, :3].transpose(0, 2, 3, 1)
    return planes.mean(1)[..., None] if min(stack.shape[-2:]) >= _LEAST_SIDE else None


def _likeness(pictures: np.ndarray) -> float:
    """How much more a pixel correlates with the one below it than with one half a picture away."""
    centred = (pictures - np.median(pictures, 0)).reshape(len(pictures), pictures.shape[1], -1)
    centred /= np.maximum(np.linalg.norm(centred, axis=(1, 2), keepdims=True), 1e-300)
    near, far = (np.roll(centred, rows, 1) for rows in (1, centred.shape[1] // 2))
    return float((centred * (near - far)).sum() / len(centred))


def _pixels(pictures: np.ndarray) -> np.ndarray:
    """The first picture. Stretching each channel over its usual range undoes a normalisation."""
    lows, highs = pictures.min((1, 2)), pictures.max((1, 2))
    low = np.minimum(lows[0], np.quantile(lows, 0.1, 0))
    high = np.maximum(highs[0], np.quantile(highs, 0.9, 0))
    pixels = (255 * (pictures[0] - low) / np.where(high > low, high - low, 1)).round()
    return pixels.astype(np.uint8) if pixels.shape[2] == 3 else pixels[..., 0].astype(np.uint8)


def _values(own: np.ndarray, stack: np.ndarray, names: Sequence[str] | None) -> dict[str, float]:
    """All of a few values. Of many, those furthest from the other samples', in their own order."""
    own, rows = own.ravel(), stack.reshape(len(stack), -1)
    spread = rows.std(0)
    oddness = np.abs(rows[0] - rows.mean(0)) / np.where(spread > 0, spread, 1)
    oddest = np.argsort(-np.where(np.isfinite(own), oddness, np.inf), kind="stable")
    named = names if names is not None and len(names) == len(own) else None
    return {named[i] if named else f"[{i}]": float(own[i]) for i in sorted(oddest[:_MOST_VALUES])}
