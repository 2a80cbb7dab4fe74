"""The keys of a recipe and the values they take.

A field's description completes the sentence "expected ..." in an error message.
"""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    InstanceOf,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from gradcli.errors import listing
from gradcli.recipe.references import Reference

LossName = Literal["cross_entropy", "nll", "mse", "l1", "huber", "bce", "causal_lm"]
Task = Literal[
    "causal_lm",
    "masked_lm",
    "seq2seq",
    "text_classification",
    "token_classification",
    "image_classification",
]

CHECKPOINT_KEY = ("model", "checkpoint")
IMAGES_KEY = ("data", "images")
PATH_KEYS = [CHECKPOINT_KEY, IMAGES_KEY]
PATH_KEYS += [("data", key) for key in ("csv", "parquet", "jsonl", "tensors", "text")]
CODE_KEYS = [("model", "factory"), ("data", "factory"), ("data", "collate"), ("loss", "factory")]
HUB_KEYS = [("model", "hf"), ("model", "adapter"), ("data", "tokenizer")]
_NAME_KEYS = ("target", "features", "id", "text_column", "classes", "inputs", "encoding")
TEXT_KEYS = {*PATH_KEYS, *HUB_KEYS, *(("data", key) for key in _NAME_KEYS)}
TEXT_KEYS |= {("params", "include"), ("params", "exclude"), ("tract", "layer")}
TEXT_KEYS |= {("implicit", "layer"), ("implicit", "cell")}
"""Keys whose values are names, even where they look like numbers."""

SHORTHANDS: dict[tuple[Any, ...], str] = {("loss",): "name", ("params",): "include"}
"""Sections that may be written as the value of one of their keys."""


class KeyFault(ValueError):
    """What is wrong with one key of a section."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _as_names(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    return [str(item) if isinstance(item, int) else item for item in items]


def _as_index(value: Any) -> Any:
    """A class's index is read as text, like its name."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"no encoding is named {name!r}. Try cp1252 or utf-16.") from None
    return name


Names = Annotated[list[str], BeforeValidator(_as_names)]
_ClassIndex = Annotated[int, Field(ge=0, lt=10**7), BeforeValidator(_as_index)]
Code = InstanceOf[Reference]
_CODE = "FILE.py:NAME or PACKAGE.MODULE:NAME"
_ARGS = "keyword arguments, such as {hidden: 64}"
_TABLE = ("target", "features", "id", "text_column", "classes", "shape", "scale")
_TOKENS = ("tokenizer", "max_length")


def _key(expected: str, **limits: Any) -> Any:
    return Field(default=None, description=expected, **limits)


class Section(BaseModel):
    """A mapping in which an unknown key is an error and a null value is as good as none."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @classmethod
    def by_key(cls) -> dict[str, Any]:
        """The fields under their keys in a recipe, which may be Python keywords."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if v is not None or k not in cls.by_key()}


class SourcedSection(Section):
    """A section with exactly one source, which settles the other keys that it may have."""

    KEYS_OF_SOURCE: ClassVar[dict[str, tuple[str, ...]]]

    @property
    def source(self) -> str:
        return next(key for key in self.KEYS_OF_SOURCE if key in self.model_fields_set)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = [key for key in self.KEYS_OF_SOURCE if key in self.model_fields_set]
        if not sources:
            raise ValueError(f"no source. Add one of: {listing(list(self.KEYS_OF_SOURCE))}.")
        if len(sources) > 1:
            raise ValueError(
                f"{' and '.join(sources)} are each a source. Keep one; null removes a key."
            )
        for key in sorted(self.model_fields_set):
            owners = [source for source, keys in self.KEYS_OF_SOURCE.items() if key in keys]
            if owners and self.source not in owners:
                raise KeyFault(key, f"goes with {listing(owners)}, not {self.source}. Remove it.")
        return self


class ModelSection(SourcedSection):
    KEYS_OF_SOURCE = {"factory": (), "hf": ("task", "adapter"), "timm": ()}

    factory: Code | None = _key(_CODE)
    hf: str | None = _key("a Hugging Face model id or folder")
    timm: str | None = _key("the name of a timm model")
    args: dict[str, Any] = Field(default={}, description=_ARGS)
    checkpoint: Path | None = _key("a file or folder")
    mode: Literal["eval", "train"] = "eval"
    task: Task | None = None
    adapter: str | None = _key("a PEFT adapter's id or folder")


class DataSection(SourcedSection):
    KEYS_OF_SOURCE = {
        "csv": (*_TABLE, *_TOKENS, "encoding", "decimal", "quotes"),
        "parquet": (*_TABLE, *_TOKENS),
        "jsonl": (*_TABLE, *_TOKENS, "encoding"),
        "tensors": ("inputs", "target", "classes"),
        "images": ("size", "mean", "std", "classes"),
        "text": (*_TOKENS, "sample", "encoding"),
        "factory": ("args", "collate"),
    }

    csv: Path | None = _key("a file")
    parquet: Path | None = _key("a file")
    jsonl: Path | None = _key("a file")
    tensors: Path | None = _key("a file")
    images: Path | None = _key("a folder")
    text: Path | None = _key("a file")
    factory: Code | None = _key(_CODE)
    limit: PositiveInt | None = _key("a whole number above 0")
    target: Names | None = _key("a name or a list of names", min_length=1)
    features: Names | None = _key("a list of columns", min_length=1)
    id: str | None = _key("a column")
    text_column: str | None = _key("a column")
    classes: dict[str, _ClassIndex] | Names | None = _key(
        "a list of class names in the order of the outputs, or {NAME: INDEX}", min_length=1
    )
    shape: list[PositiveInt] | None = _key("a list of sizes, such as [1, 8, 8]")
    scale: FiniteFloat | None = _key("a number to multiply the features by, such as 0.0625")
    encoding: str = Field(default="utf-8", description="the name of an encoding, such as cp1252")
    decimal: Literal[".", ","] | None = _key('"." or ","')
    quotes: bool = Field(default=True, description="true or false")
    inputs: dict[str, str] | Annotated[Names, Field(min_length=1)] = Field(
        default=["x"], description="a key, a list of keys, or {ARGUMENT: KEY}"
    )
    size: PositiveInt | Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = (
        _key("a number of pixels, or [height, width]")
    )
    mean: FiniteFloat | list[FiniteFloat] | None = _key("a number, or one per channel")
    std: PositiveFloat | list[PositiveFloat] | None = _key("a number above 0, or one per channel")
    tokenizer: str | Code | None = _key(f"bytes, a Hugging Face id or folder, or {_CODE}")
    max_length: PositiveInt | None = _key("a whole number above 0")
    sample: Literal["line", "block"] = "line"
    args: dict[str, Any] = Field(default={}, description=_ARGS)
    collate: Code | None = _key(_CODE)

    @field_validator("classes")
    @classmethod
    def _distinct_classes(cls, names: Any) -> Any:
        if repeated := [name for name, count in Counter(list(names)).items() if count > 1]:
            raise ValueError(f"{repeated[0]!r} is listed twice. List it once.")
        return names

    _known_encoding = field_validator("encoding")(known_encoding)

    @field_validator("mean", "std")
    @classmethod
    def _one_per_channel(cls, value: Any) -> Any:
        if isinstance(value, list) and len(value) not in (1, 3):
            raise ValueError("give one number for greyscale, or three for RGB.")
        return value

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.source in ("csv", "parquet", "jsonl"):
            if self.target is None and self.text_column is None:
                raise KeyFault("target", "missing. Name the column that holds the labels.")
            foreign = ("features", "shape", "scale") if self.text_column else _TOKENS
            for key in sorted(self.model_fields_set.intersection(foreign)):
                relation = "does not go with" if self.text_column else "needs"
                raise KeyFault(key, f"{relation} text_column. Remove it.")
        if self.tensors and len(self.target or ()) > 1:
            raise KeyFault("target", "a tensor file has one target. Name one key.")
        return self


class LossSection(SourcedSection):
    KEYS_OF_SOURCE = {"name": (), "factory": ()}

    name: LossName | None = None
    factory: Code | None = _key(_CODE)
    args: dict[str, Any] = Field(default={}, description=_ARGS)


class ParamsSection(Section):
    include: Names = Field(default=["*"], description="a list of patterns")
    exclude: Names = Field(default=[], description="a list of patterns")


class TractSection(Section):
    layer: str | None = _key("the name of a Linear or convolutional layer")
    lam: FiniteFloat | None = _key("a number above 0", alias="lambda", gt=0)


class ImplicitSection(Section):
    layer: str | None = _key("the name of the module that returns the equilibrium")
    cell: str | None = _key("the name of the module called as cell(z, *layer_inputs)")
    backward: Literal["ift", "phantom"] | None = None
    solver: Literal["iterate", "anderson", "broyden"] | None = None
    steps: PositiveInt | None = _key("a whole number above 0")
    tau: float | None = _key("a number above 0 and at most 1", gt=0, le=1)
    supervise_all: bool | None = _key("true or false")
    tolerance: float | None = _key("a number between 0 and 1", gt=0, lt=1)
    max_steps: PositiveInt | None = _key("a whole number above 0")


class Recipe(Section):
    """A checked recipe. Its paths are absolute."""

    model: ModelSection
    data: DataSection
    loss: LossSection | None = None
    params: ParamsSection = ParamsSection()
    tract: TractSection | None = None
    implicit: ImplicitSection | None = None
    batch_size: PositiveInt | Literal["auto"] = Field(
        default="auto", description="auto or a whole number above 0"
    )
    device: str = Field(
        default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N"
    )
    dtype: Literal["float32", "float64", "bfloat16", "float16"] | None = None
    seed: int = Field(default=0, ge=0, description="a whole number, 0 or more")

    @field_validator("loss", "params", mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any, info: Any) -> Any:
        return value if isinstance(value, dict) else {SHORTHANDS[(info.field_name,)]: value}


SECTIONS: dict[tuple[Any, ...], type[Section]] = {
    (): Recipe,
    ("model",): ModelSection,
    ("data",): DataSection,
    ("loss",): LossSection,
    ("params",): ParamsSection,
    ("tract",): TractSection,
    ("implicit",): ImplicitSection,
}
