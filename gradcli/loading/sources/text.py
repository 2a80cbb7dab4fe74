"""Text as right-padded token ids, with the target that the model's task calls for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from gradcli.errors import InputError
from gradcli.loading.inputs import prepared
from gradcli.loading.samples import Batch, Samples
from gradcli.loading.sources.annotated import AnnotatedSamples
from gradcli.loading.sources.labels import Labels
from gradcli.loading.sources.request import Request
from gradcli.loading.sources.tokenizing import Rows, Tokenizer, choose_tokenizer, takes

IGNORED = -100
MASKED_SHARE = 0.15

Ids = Sequence[Any] | None


@dataclass(frozen=True)
class Texts:
    """Each sample's text, and where it was written, by the sample's position."""

    values: Sequence[str]
    place: Callable[[int], str]


class Ragged:
    """Rows of unequal length, end to end in one array."""

    def __init__(self, rows: Rows) -> None:
        self.lengths = np.array([len(row) for row in rows])
        self._starts = self.lengths.cumsum() - self.lengths
        self._flat = np.fromiter(chain.from_iterable(rows), np.int64, self.lengths.sum())

    def real(self, positions: Sequence[int]) -> np.ndarray:
        """Which elements of `padded` are not padding."""
        lengths = self.lengths[list(positions)]
        return np.arange(lengths.max()) < lengths[:, None]

    def padded(self, positions: Sequence[int], fill: int) -> torch.Tensor:
        real = self.real(positions)
        where = self._starts[list(positions), None] + np.arange(real.shape[1])
        return torch.from_numpy(np.where(real, self._flat.take(where, mode="clip"), fill))


class TokenSamples(AnnotatedSamples):
    """For a causal model: the target is the input itself, which the loss shifts.

    Attributes:
        texts: What each sample was made from, unless it is a block of a longer text.
    """

    lengths: np.ndarray
    texts: Sequence[str] | None = None

    def __init__(
        self,
        inputs: dict[str, Rows],
        tokenizer: Tokenizer,
        request: Request,
        ids: Ids,
        labels: Labels | None = None,
    ) -> None:
        super().__init__(ids, labels)
        self._by_name = request.model.hub_task is not None
        self._masked = self._by_name or takes(request, "attention_mask")
        self._tokens = Ragged(inputs["input_ids"])
        typed = self._by_name and "token_type_ids" in inputs
        self._types = Ragged(inputs["token_type_ids"]) if typed else None
        self._tokenizer, self._pad_id = tokenizer, _pad_id(tokenizer, request)
        self.lengths = self._tokens.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def collate(self, items: Sequence[Any]) -> Batch:
        tokens = self._tokens.padded(items, self._pad_id)
        return self._batch(items, tokens, self._target(items))

    def original(self, position: int) -> str | None:
        if self.texts is not None:
            return self.texts[position]
        return self._tokenizer.decoded(self._tokens.padded([position], 0)[0].tolist())

    def _target(self, positions: Sequence[int]) -> torch.Tensor:
        return self._tokens.padded(positions, IGNORED)

    def _batch(self, positions: Sequence[int], tokens: torch.Tensor, target: Any) -> Batch:
        kwargs = {"input_ids": tokens} if self._by_name else {}
        if self._masked:
            kwargs["attention_mask"] = torch.from_numpy(self._tokens.real(positions)).long()
        if self._types:
            kwargs["token_type_ids"] = self._types.padded(positions, 0)
        return Batch(() if self._by_name else (tokens,), kwargs, target, len(positions))


class LabelledSamples(TokenSamples):
    """One label, or row of numbers, per text."""

    def __init__(self, target: torch.Tensor, *common: Any) -> None:
        super().__init__(*common)
        self._targets = target

    def _target(self, positions: Sequence[int]) -> torch.Tensor:
        return self._targets[list(positions)]


class MaskedSamples(TokenSamples):
    """For a masked language model. An item is a position and the tokens of it to hide."""

    def __init__(
        self, inputs: dict[str, Rows], tokenizer: Tokenizer, request: Request, ids: Ids
    ) -> None:
        super().__init__(inputs, tokenizer, request, ids)
        if tokenizer.mask_id is None:
            raise InputError("data.tokenizer: it has no mask token. Use the model's own.")
        self._mask_id = tokenizer.mask_id
        self._special_ids = tokenizer.special_ids

    def read(self, positions: Sequence[int], seed: int) -> list[Any]:
        return [(position, self._hidden(position, seed)) for position in positions]

    def collate(self, items: Sequence[Any]) -> Batch:
        positions = [position for position, _ in items]
        tokens = self._tokens.padded(positions, self._pad_id)
        target = torch.full_like(tokens, IGNORED)
        for row, (_, hidden) in enumerate(items):
            target[row, hidden] = tokens[row, hidden]
        return self._batch(positions, tokens.masked_fill(target != IGNORED, self._mask_id), target)

    def extents(self, items: Sequence[Any]) -> Sequence[int] | None:
        return super().extents([position for position, _ in items])

    def _hidden(self, position: int, seed: int) -> torch.Tensor:
        tokens = self._tokens.padded([position], 0)[0].numpy()
        ordinary = np.flatnonzero(~np.isin(tokens, self._special_ids))
        shuffled = np.random.default_rng([seed % 2**64, position]).permutation(ordinary)
        return torch.from_numpy(shuffled[: max(1, round(MASKED_SHARE * len(ordinary)))])


class PairedSamples(TokenSamples):
    """For a sequence-to-sequence model, whose decoder reads the target one token late."""

    def __init__(self, outputs: Rows, model: Any, *common: Any) -> None:
        super().__init__(*common)
        self._outputs = Ragged(outputs)
        self._model = model

    def collate(self, items: Sequence[Any]) -> Batch:
        return prepared(self._model, super().collate(items))

    def extents(self, items: Sequence[Any]) -> Sequence[int] | None:
        """Equal only where the lengths of both input and target are."""
        return ((self.lengths[list(items)] << 32) + self._outputs.lengths[list(items)]).tolist()

    def _target(self, positions: Sequence[int]) -> torch.Tensor:
        return self._outputs.padded(positions, IGNORED)


def read_text_file(request: Request) -> Samples:
    """A sample per line that is not blank, or per block of `max_length` tokens."""
    text, path = request.text(), request.path
    if not text.strip():
        raise InputError(f"{path}: the file is empty. Give one with text in it.")
    if request.data.sample == "line":
        lines = {n: line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
        numbers = list(lines)
        texts = Texts(list(lines.values()), lambda row: f"{path}, line {numbers[row]}")
        return unlabelled_texts(texts, numbers, request)
    kind = _language_modelling(request)
    tokenizer = choose_tokenizer(request)
    if (size := tokenizer.max_length) is None:
        raise InputError("data.max_length: missing. Set it to the number of tokens in a block.")
    stream = tokenizer.stream(text)
    blocks = [stream[start : start + size] for start in range(0, len(stream), size)]
    return kind({"input_ids": blocks}, tokenizer, request, None)


def unlabelled_texts(texts: Texts, ids: Ids, request: Request) -> Samples:
    kind = _language_modelling(request)
    tokenizer = choose_tokenizer(request)
    samples = kind(_encode(texts, tokenizer, request), tokenizer, request, ids)
    samples.texts = texts.values
    if kind is TokenSamples and (single := int((samples.lengths == 1).sum())):
        request.notes.append(
            f"Samples of one token have nothing to predict, so their loss is 0: {single:,}."
        )
    return samples


def labelled_texts(
    texts: Texts, target: torch.Tensor, ids: Ids, labels: Labels | None, request: Request
) -> Samples:
    task = request.model.hub_task
    if request.loss.name == "causal_lm" or task in ("causal_lm", "masked_lm"):
        raise InputError(
            "data.target: a language model predicts the text itself. Remove this key, or for a "
            "classifier set model.task to text_classification and the loss to cross_entropy."
        )
    if task == "token_classification":
        raise InputError("data.target: labels per token need data.tensors or data.factory.")
    tokenizer = choose_tokenizer(request)
    inputs = _encode(texts, tokenizer, request)
    samples = LabelledSamples(target, inputs, tokenizer, request, ids, labels)
    samples.texts = texts.values
    return samples


def paired_texts(texts: Texts, targets: Texts, ids: Ids, request: Request) -> Samples:
    _refuse_shifting(request)
    tokenizer = choose_tokenizer(request)
    inputs = _encode(texts, tokenizer, request)
    outputs = tokenizer.targets(targets.values)
    _check_lengths(targets, outputs, tokenizer, request)
    samples = PairedSamples(outputs, request.model.module, inputs, tokenizer, request, ids)
    samples.texts = texts.values
    return samples


def _language_modelling(request: Request) -> type[TokenSamples]:
    task, loss = request.model.hub_task, request.loss.name
    if task == "masked_lm":
        _refuse_shifting(request)
        return MaskedSamples
    if task not in (None, "causal_lm"):
        raise InputError(
            f"{request.path}: a {task} model needs targets. "
            "Give a csv, jsonl or parquet file with data.text_column and data.target."
        )
    if loss not in (None, "causal_lm"):
        raise InputError(f"loss: {loss} needs a target. For next-token prediction use causal_lm.")
    return TokenSamples


def _refuse_shifting(request: Request) -> None:
    if request.loss.name == "causal_lm":
        raise InputError(
            f"loss: causal_lm shifts the targets, which is wrong for a {request.model.hub_task} "
            "model. Use cross_entropy."
        )


def _encode(texts: Texts, tokenizer: Tokenizer, request: Request) -> dict[str, Rows]:
    inputs = tokenizer.inputs(texts.values)
    _check_lengths(texts, inputs["input_ids"], tokenizer, request)
    return inputs


def _check_lengths(texts: Texts, rows: Rows, tokenizer: Tokenizer, request: Request) -> None:
    for position, (text, row) in enumerate(zip(texts.values, rows)):
        if not text.strip() or not row:
            fault = "the tokenizer finds no tokens" if text.strip() else "empty"
            raise InputError(f"{texts.place(position)}: {fault}. Add text or remove the sample.")
    if full := sum(len(row) == tokenizer.max_length for row in rows):
        request.notes.append(
            f"Texts are cut at {tokenizer.max_length:,} tokens; {full:,} of {len(rows):,} reach it."
        )


def _pad_id(tokenizer: Tokenizer, request: Request) -> int:
    """A decoder that classifies finds each row's last token by its configured padding id."""
    if request.model.hub_task != "text_classification":
        return tokenizer.pad_id
    config: Any = request.model.module.config
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_id
    return config.pad_token_id
