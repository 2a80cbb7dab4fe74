"""Tensors, Datasets, DataLoaders and streams as `Samples`."""

import copy
import random
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from gradcli import randomness
from gradcli.errors import InputError, listing
from gradcli.loading import loaders
from gradcli.loading.items import as_batch, as_tensor, extent, leaves, mapped, stack_items
from gradcli.loading.samples import Batch, Samples
from gradcli.loading.spool import Spool

if TYPE_CHECKING:
    from gradcli.loading.problem import Settings

Collate = Callable[[list[Any]], Any]

_FORMS = "Give a Dataset, a DataLoader, a list of (inputs, target) items, or (inputs, targets)."


class TensorSamples(Samples):
    """Samples held in memory, one along the first axis of every tensor or array.

    Args:
        inputs: A tensor, or a tuple or dict of them.
        target: The same, or None where the loss needs no target.
    """

    collates_copies = True

    def __init__(self, inputs: Any, target: Any) -> None:
        self._columns = (_tensors(inputs), _tensors(target))
        shapes = [tuple(part.shape) for part in leaves(self._columns) if part is not None]
        if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise InputError(
                f"data: the inputs and targets have shapes {listing(shapes)}. "
                "Each needs one row per sample along its first axis."
            )
        self._count = shapes[0][0]

    def __len__(self) -> int:
        return self._count

    def collate(self, items: Sequence[Any]) -> Batch:
        index = torch.from_numpy(np.array(items, dtype=np.int64))

        def select(part: Tensor | None) -> Tensor | None:
            return None if part is None else part.index_select(0, index.to(part.device))

        return as_batch(mapped(select, self._columns), len(items))


class _Item(NamedTuple):
    value: Any
    position: int
    seed: int


class DatasetSamples(Samples):
    """The items of anything that has a length and can be indexed.

    Args:
        dataset: Its items may be drawn at random from the global generators.
        collate: Joins a list of items. Without it they are stacked.
        keys: The dataset indices to use, if not all. They become the `id` column.
    """

    def __init__(self, dataset: Any, collate: Collate | None, keys: list[Any] | None) -> None:
        self._dataset, self._collate, self._keys = dataset, collate, keys
        self._augments = False
        self._sorts: bool | None = None

    def __len__(self) -> int:
        return len(self._dataset if self._keys is None else self._keys)

    def read(self, positions: Sequence[int], seed: int) -> list[Any]:
        # Seeding costs more than reading a small item, so it starts with the first draw seen.
        if not self._augments:
            before = _generator_states()
            items = [self._item(position, seed) for position in map(int, positions)]
            if _generator_states() == before:
                return items
            self._augments = True
        items = []
        for position in map(int, positions):
            randomness.reseed(seed, position)
            items.append(self._item(position, seed))
        return items

    def collate(self, items: Sequence[Any]) -> Batch:
        if self._collate is None:
            return as_batch(stack_items([item.value for item in items]), len(items))
        if self._sorts is None and len(items) > 1:
            self._sorts = _ignores_order(self._collate, items)
        if self._sorts and len(items) > 1:
            raise RuntimeError(
                "The collate function sorts its items, so its rows cannot be matched to samples. "
                "Keep their order (pack_padded_sequence takes enforce_sorted=False)."
            )
        return as_batch(_joined(self._collate, items), len(items))

    def extents(self, items: Sequence[Any]) -> Sequence[int] | None:
        return [extent(item.value) for item in items]

    def describe(self, positions: Sequence[int]) -> Mapping[str, Sequence[Any]]:
        return {} if self._keys is None else {"id": [self._keys[at] for at in positions]}

    def _item(self, position: int, seed: int) -> _Item:
        key = position if self._keys is None else self._keys[position]
        return _Item(self._dataset[key], position, seed)


def _joined(collate: Collate, items: Sequence[_Item]) -> Any:
    """Collate copies of `items`. A function that draws (to mask tokens, say) repeats itself."""
    with randomness.preserved():
        randomness.reseed(items[0].seed, len(items), *sorted(item.position for item in items))
        return collate([mapped(_copy, item.value) for item in items])


def _ignores_order(collate: Collate, items: Sequence[_Item]) -> bool | None:
    """Whether `collate` sorts by length, or None if items of one length cannot show it."""
    sizes = [extent(item.value) for item in items]
    if min(sizes) == max(sizes):
        return None
    pair = [items[sizes.index(min(sizes))], items[sizes.index(max(sizes))]]
    forward, backward = (
        leaves(vars(as_batch(_joined(collate, order), 2))) for order in (pair, pair[::-1])
    )
    return all(
        first.equal(second) for first, second in zip(forward, backward) if isinstance(first, Tensor)
    )


def as_samples(
    data: Any, collate: Collate | None, settings: "Settings", notes: list[str]
) -> Samples:
    """Adapt a user's data, leaving the random state as it was.

    An item is `(inputs, target)` with inputs a tensor, a tuple or a dict; `(x1, x2, ..., target)`;
    or one dict with a `labels` or `label` entry (or just `input_ids`, for `causal_lm`).

    Args:
        data: One of the following.

            - A map-style Dataset or a list of items. Random augmentation is seeded per sample.
            - An iterable dataset or a generator of items. It is read once, into a temporary file.
              With a limit, a stream of unknown length is read for ten times the limit, and for at
              least 2,000 items.
            - A DataLoader. Its collate function is kept, and so is the subset that its sampler
              selects; its batch size and its shuffle are not.
            - `(inputs, targets)` as tensors or arrays, or a dict of them with a `labels` entry.
        collate: Joins a list of items into a batch, in place of a DataLoader's own. It gets
            copies of the items. If it sorts them, or if there is none and their shapes differ,
            samples are taken one at a time.
        settings: Gives the seed and the limit.
        notes: Receives what the user should know about how the data was read.
    """
    if isinstance(data, Samples):
        return data
    with randomness.preserved():
        randomness.reseed(settings.seed)
        samples = _adapted(data, collate, settings.limit, notes)
        if len(samples) == 0:
            raise InputError("data: there are no samples. Check the source and any filter on it.")
        samples.collate(samples.read([0], settings.seed))
    return samples


def _adapted(data: Any, collate: Collate | None, limit: int | None, notes: list[str]) -> Samples:
    keys = None
    if isinstance(data, DataLoader):
        loader, data = data, data.dataset
        if loader.batch_sampler is None:
            return DatasetSamples(
                _spooled(loaders.unbatched(loader, notes), limit, notes), collate, None
            )
        if collate is None and loader.collate_fn is not default_collate:
            collate = loader.collate_fn
        if not isinstance(data, IterableDataset):
            keys = loaders.selected_keys(loader, notes)
    elif _holds_columns(data, collate):
        return _from_columns(data, collate)
    elif isinstance(data, str | bytes | Tensor | np.ndarray) or hasattr(data, "iloc"):
        raise InputError(f"data: a lone {type(data).__name__} is not a dataset. {_FORMS}")
    if keys is not None:
        return DatasetSamples(data, collate, keys)
    plain = isinstance(data, TensorDataset) and type(data).__getitem__ is TensorDataset.__getitem__
    if plain and collate is None and len(data) == len(data.tensors[0]):
        return _from_columns(data.tensors, None)
    indexable = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if indexable and not isinstance(data, IterableDataset):
        return DatasetSamples(data, collate, None)
    if isinstance(data, Iterable):
        return DatasetSamples(_spooled(data, limit, notes), collate, None)
    raise InputError(f"data: a {type(data).__name__} has no length and no iterator. {_FORMS}")


def _holds_columns(data: Any, collate: Collate | None) -> bool:
    """Whether `data` is laid out like one batch, as opposed to a sequence of items."""
    if not isinstance(data, Mapping | tuple | list) or not data:
        return False
    parts = data.values() if isinstance(data, Mapping) else data
    if all(isinstance(part, Dataset | DataLoader) for part in parts):
        raise InputError(f"data: got {len(data)} datasets or loaders. Give just one of them.")
    if isinstance(data, Mapping):
        return True
    last = data[-1]
    if isinstance(data, list):
        return len(data) == 2 and hasattr(last, "shape") and collate is None
    return len(data) > 1 and (last is None or isinstance(last, list) or hasattr(last, "shape"))


def _from_columns(columns: Any, collate: Collate | None) -> Samples:
    if not isinstance(columns, Mapping) and any(isinstance(part, list) for part in columns[:-1]):
        # A list holds one entry per sample, and those may differ in shape.
        counts = [len(part) for part in columns]
        if len(set(counts)) > 1:
            raise InputError(
                f"data: the inputs and targets have lengths {listing(counts)}. "
                "Each needs one entry per sample."
            )
        return DatasetSamples(list(zip(*columns)), collate, None)
    if collate is not None:
        return DatasetSamples(list(loaders.rows(_tensors(columns))), collate, None)
    whole = as_batch(columns, 0)
    return TensorSamples(whole.kwargs or whole.args, whole.target)


def _tensors(columns: Any) -> Any:
    if isinstance(columns, Mapping):
        return {key: _tensors(part) for key, part in columns.items()}
    if isinstance(columns, tuple):
        return tuple(_tensors(part) for part in columns)
    if isinstance(columns, list) and len(set(map(extent, columns))) > 1:
        raise InputError(
            "data: the samples differ in length, so they do not form one tensor. "
            "Give a list of items, one per sample, and a `collate` function that pads them."
        )
    return None if columns is None else as_tensor(columns)


def _spooled(stream: Iterable[Any], limit: int | None, notes: list[str]) -> Spool:
    if limit is None or isinstance(stream, Sized):
        return Spool(stream)
    most = max(10 * limit, 2000)
    spool = Spool(islice(stream, most))
    if len(spool) == most:
        notes.append(f"The data is a stream: samples are drawn from its first {most:,} items only.")
    return spool


def _copy(value: Any) -> Any:
    # `copy.copy` of a tensor shares its memory, and `deepcopy` takes the whole storage of a view.
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


def _generator_states() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    torch_state = torch.default_generator.get_state().numpy().tobytes()
    return torch_state, np.asarray(key).tobytes(), rest, random.getstate()
