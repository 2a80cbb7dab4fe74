"""Tokenizers behind one interface: Hugging Face's, UTF-8 bytes, and the user's function."""

import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from gradcli.errors import InputError
from gradcli.loading.models import load_tokenizer
from gradcli.loading.sources.request import Request
from gradcli.recipe.references import Reference

Rows = Sequence[Sequence[int]]


class Tokenizer(ABC):
    """Turns texts into the model's inputs, of at most `max_length` tokens each."""

    pad_id = 0
    mask_id: int | None = None
    special_ids: Sequence[int] = ()

    def __init__(self, request: Request) -> None:
        self.max_length = request.data.max_length or request.model.max_length

    @abstractmethod
    def inputs(self, texts: Sequence[str]) -> dict[str, Rows]:
        """`input_ids`, and any other per-token input, by argument name."""

    @abstractmethod
    def stream(self, text: str) -> Sequence[int]:
        """The ids of a long text, uncut and with no special tokens added."""

    def targets(self, texts: Sequence[str]) -> Rows:
        """The ids that a sequence-to-sequence model is to produce."""
        return self.inputs(texts)["input_ids"]

    def decoded(self, ids: list[int]) -> str | None:
        """The text of `ids`, if this tokenizer can tell."""
        return None


class FunctionTokenizer(Tokenizer):
    def __init__(self, request: Request, function: Callable[[str], Any]) -> None:
        super().__init__(request)
        self._function = function

    def inputs(self, texts: Sequence[str]) -> dict[str, Rows]:
        return {"input_ids": [self.stream(text)[: self.max_length] for text in texts]}

    def stream(self, text: str) -> Sequence[int]:
        ids = self._function(text)
        try:
            return ids if isinstance(ids, bytes) else [operator.index(token) for token in ids]
        except TypeError:
            raise InputError(
                f"data.tokenizer: it returned {repr(ids)[:40]}. Return a list of integer ids."
            ) from None


class ByteTokenizer(FunctionTokenizer):
    def __init__(self, request: Request) -> None:
        super().__init__(request, str.encode)

    def decoded(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")


class HubTokenizer(Tokenizer):
    def __init__(self, request: Request, tokenizer: Any) -> None:
        super().__init__(request)
        self._tokenizer = tokenizer
        self.pad_id = next(
            token
            for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
            if token is not None
        )
        self.mask_id = tokenizer.mask_token_id
        self.special_ids = sorted(set(tokenizer.all_special_ids) - {tokenizer.unk_token_id})

    def inputs(self, texts: Sequence[str]) -> dict[str, Rows]:
        encoded = self._encode(text=list(texts))
        return {name: encoded[name] for name in ("input_ids", "token_type_ids") if name in encoded}

    def stream(self, text: str) -> Sequence[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def targets(self, texts: Sequence[str]) -> Rows:
        return self._encode(text_target=list(texts))["input_ids"]

    def decoded(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def _encode(self, **texts: list[str]) -> Any:
        return self._tokenizer(
            **texts,
            truncation=self.max_length is not None,
            max_length=self.max_length,
            return_attention_mask=False,
            verbose=False,
        )


def choose_tokenizer(request: Request) -> Tokenizer:
    """The one that the recipe names, or else the model's own."""
    named, limit = request.data.tokenizer, request.model.max_length
    if limit and (request.data.max_length or 0) > limit:
        raise InputError(f"data.max_length: the model takes at most {limit:,} tokens. Lower it.")
    if named == "bytes":
        return ByteTokenizer(request)
    if isinstance(named, Reference):
        return FunctionTokenizer(request, named.resolve())
    if named:
        return HubTokenizer(request, load_tokenizer(named))
    if request.model.tokenizer is None:
        raise InputError(
            "data.tokenizer: missing, and the model brings none. "
            "Set it to bytes, a Hugging Face id or folder, or FILE.py:FUNCTION."
        )
    return HubTokenizer(request, request.model.tokenizer())


def takes(request: Request, argument: str) -> bool:
    """Whether the model's `forward` has a parameter of this name."""
    forward = request.model.module.forward
    if schema := getattr(forward, "schema", None):  # TorchScript has no Python signature
        return any(parameter.name == argument for parameter in schema.arguments)
    return argument in inspect.signature(forward).parameters
