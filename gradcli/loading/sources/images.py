"""A folder of images with a subfolder per class, decoded as they are needed."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from gradcli.errors import InputError, listing
from gradcli.loading.extras import require
from gradcli.loading.samples import Batch
from gradcli.loading.sources.annotated import AnnotatedSamples
from gradcli.loading.sources.labels import Labels
from gradcli.loading.sources.request import Request

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Smaller images spend their time in Python, where threads only get in each other's way.
_THREADED_PIXELS = 128 * 128
_KEPT_BYTES = 48 * 2**20
_PREVIEW_SIDE = 384


class ImageSamples(AnnotatedSamples):
    """An item is a position and its pixels. The id is the path inside the folder.

    An image that is read a second time is kept for later passes, as far as `_KEPT_BYTES` allow.
    """

    def __init__(self, request: Request) -> None:
        self._root = request.path
        self._pillow = require("PIL.Image", "vision")
        self._files = _find_images(request)
        folders = [file.partition("/")[0] for file in self._files]
        labels = Labels(folders, lambda row: str(self._root / folders[row]), request, folders=True)
        super().__init__(self._files, labels)
        self._target = labels.target
        self._by_name = request.model.hub_task is not None
        self._levels: np.ndarray | None = None
        self._mode, self._preprocess = self._preprocessing(request)
        first = self._decoded(0)
        pixels = self._preprocess(first)
        self._shape, self._room = pixels.shape, _KEPT_BYTES // pixels.nbytes
        self._threaded = (
            max(first.width * first.height, np.prod(self._shape[-2:])) > _THREADED_PIXELS
        )
        self._seen = np.zeros(len(self._files), bool)
        self._kept: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._files)

    def read(self, positions: Sequence[int], seed: int) -> list[Any]:
        wanted = [position for position in positions if position not in self._kept]
        threads = min(torch.get_num_threads(), len(wanted)) if self._threaded else 1
        with ThreadPoolExecutor(max(threads, 1)) as pool:
            fresh = dict(zip(wanted, (pool.map if threads > 1 else map)(self._pixels, wanted)))
        for position, pixels in fresh.items():
            if self._seen[position] and len(self._kept) < self._room:
                self._kept[position] = pixels
        self._seen[wanted] = True
        return [(at, fresh[at] if at in fresh else self._kept[at]) for at in positions]

    def collate(self, items: Sequence[Any]) -> Batch:
        positions, images = zip(*items)
        if self._levels is None:
            pixels = torch.stack(images)
        else:
            values = np.empty((len(images), *self._shape))
            for image, row in zip(images, values):
                for levels, channel, plane in zip(self._levels, image, row):
                    levels.take(channel, out=plane, mode="wrap")
            pixels = torch.from_numpy(values)
        target = self._target[list(positions)]
        if self._by_name:
            return Batch((), {"pixel_values": pixels}, target, len(items))
        return Batch((pixels,), {}, target, len(items))

    def original(self, position: int) -> np.ndarray:
        image = self._decoded(position)
        image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        return np.asarray(image)

    def _pixels(self, position: int) -> Any:
        pixels = self._preprocess(self._decoded(position))
        if pixels.shape != self._shape:
            raise InputError(
                f"{self._root / self._files[position]}: shape {list(pixels.shape)}, where "
                f"{self._files[0]} has {list(self._shape)}. Set data.size to resize them."
            )
        return pixels

    def _decoded(self, position: int) -> Any:
        file = os.path.join(self._root, self._files[position])
        try:
            with self._pillow.open(file) as stored:
                image = stored
                if stored.mode.startswith("I;16"):  # Pillow would clip these at 255
                    image = self._pillow.fromarray((np.asarray(stored) >> 8).astype(np.uint8))
                return image.convert(self._mode)
        except Exception as error:  # each of Pillow's decoders fails in its own way
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            cause = "not an image" if "cannot identify" in cause else cause
            raise InputError(
                f"{file}: cannot be decoded ({cause}). Replace or remove it."
            ) from None

    def _preprocessing(self, request: Request) -> tuple[str, Callable[[Any], Any]]:
        """Pillow's mode to decode to, and the function from there to an item's pixels.

        Unless the model has its own, they stay bytes, and `_levels` gives each channel's values.
        """
        data, own = request.data, request.model.preprocess
        if own and (data.size, data.mean, data.std) == (None, None, None):
            request.notes.append("Images go through the model's own preprocessing.")
            return "RGB", own()
        given = {len(values) for values in (data.mean, data.std) if isinstance(values, list)}
        first = next((m for m in request.model.module.modules() if isinstance(m, nn.Conv2d)), None)
        grey = 3 not in given and (first.in_channels == 1 if first else 1 in given)
        mean, std = (np.reshape(values, (-1, 1)) for values in (data.mean or 0.0, data.std or 1.0))
        self._levels = (np.tile(np.arange(256), (1 if grey else 3, 1)) / 255 - mean) / std
        request.notes.append(
            f"Images are read as {'greyscale' if grey else 'RGB'} in 0 to 1, less "
            f"{data.mean or 0} and divided by {data.std or 1}"
            f"{', not by the preprocessing of the model' if own else ''}."
        )

        def preprocess(image: Any) -> np.ndarray:
            return np.atleast_3d(np.asarray(self._resized(image, data.size))).transpose(2, 0, 1)

        return "L" if grey else "RGB", preprocess

    def _resized(self, image: Any, size: int | list[int] | None) -> Any:
        """One number: as torchvision's Resize and CenterCrop. Two: as its Resize alone."""
        bilinear = self._pillow.Resampling.BILINEAR
        if not isinstance(size, int):
            return image.resize(size[::-1], bilinear) if size else image
        if image.size == (size, size):
            return image
        image = image.resize([size * side // min(image.size) for side in image.size], bilinear)
        left, top = (round((side - size) / 2) for side in image.size)
        return image.crop((left, top, left + size, top + size))


def _find_images(request: Request) -> list[str]:
    """Paths inside the folder, sorted. Hidden files and an archiver's leavings do not count."""
    root = request.path
    images: list[str] = []
    others: list[str] = []
    for parts in sorted(_files_under(root, ())):
        is_image = len(parts) > 1 and os.path.splitext(parts[-1])[1].lower() in _SUFFIXES
        (images if is_image else others).append("/".join(parts))
    if not images:
        raise InputError(
            f"{root}: no images in subfolders. Give a folder with one subfolder per class, "
            f"holding files of these kinds: {listing(sorted(_SUFFIXES), 20)}."
        )
    if others:
        request.notes.append(f"Not images in a class folder, so ignored: {listing(others, 3)}.")
    return images


def _files_under(folder: Path | str, parts: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """A class folder may be a link. Links to folders below it are not followed."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if not entry.is_dir():
                yield (*parts, entry.name)
            elif not parts or not entry.is_symlink():
                yield from _files_under(entry.path, (*parts, entry.name))
