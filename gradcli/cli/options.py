"""The arguments and options that every analysis takes."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from gradcli.errors import InputError

DEFAULT_RECIPE = Path("recipe.yaml")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_OF_THE_COMMAND_LINE = ("first", "overrides", "format", "out", "plot", "resume", "quiet")
ARGUMENTS_HELP = (
    f"RECIPE is {DEFAULT_RECIPE} if left out. KEY=VALUE overrides one of its keys, as in "
    "data.limit=256 or model.checkpoint=epoch9.pt."
)


def number_list(text: str) -> list[float]:
    """Parse `0.1,1,10`."""
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise BadParameter(f"{text!r} is not a list of numbers such as 0.1,1,10.") from None


def count_list(text: str) -> list[int]:
    """Parse `2,4,8`."""
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise BadParameter(f"{text!r} is not a list of whole numbers such as 2,4,8.") from None


def name_list(text: str) -> list[str]:
    """Parse `first,second`."""
    return [part.strip() for part in text.split(",")]


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", text):
        raise BadParameter(f"{text!r} is not one of auto, cpu, cuda and cuda:N.")
    return text


def _batch_size(text: str) -> int | str:
    if not re.fullmatch(r"auto|0*[1-9][0-9]*", text):
        raise BadParameter(f"{text!r} is neither auto nor a whole number above zero.")
    return text if text == "auto" else int(text)


@dataclass(frozen=True)
class Shared:
    """Each field is an option of every command. None leaves a setting to the recipe."""

    first: Annotated[str | None, Argument(metavar="RECIPE", hidden=True)] = None
    overrides: Annotated[list[str] | None, Argument(metavar="KEY=VALUE", hidden=True)] = None
    device: Annotated[
        str | None,
        Option(
            parser=_device,
            autocompletion=lambda: ["auto", "cpu", "cuda"],
            metavar="auto|cpu|cuda|cuda:N",
            help="Where to compute; auto takes a GPU if there is one.",
        ),
    ] = None
    dtype: Annotated[
        Literal["float32", "float64", "bfloat16", "float16"] | None,
        Option(help="Precision of the model and its inputs."),
    ] = None
    batch_size: Annotated[
        Any,
        Option(parser=_batch_size, metavar="N|auto", help="Samples per pass: speed and memory."),
    ] = None
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Use a seeded random subset of N samples.")
    ] = None
    seed: Annotated[
        int | None, Option(min=0, metavar="N", help="Seed for subsets, shuffles and dropout.")
    ] = None
    params: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Only the parameters whose names match. Repeatable."),
    ] = None
    skip_nonfinite: Annotated[
        bool | None,
        Option("--skip-nonfinite", help="Leave NaN and infinite samples out of aggregates."),
    ] = None
    checkpoints: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="One run per checkpoint. Quote it: 'runs/*.pt'. Repeatable."),
    ] = None
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="Keep the peak under this, as in 4GB; on CUDA, the GPU's."),
    ] = None
    tf32: Annotated[
        bool | None, Option("--tf32", help="Allow TF32 on CUDA: faster, with errors near 1e-3.")
    ] = None
    trust_pickle: Annotated[
        bool, Option("--trust-pickle", help="Let checkpoints and tensor files run pickled code.")
    ] = False
    format: Annotated[
        Literal["table", "csv", "json"] | None,
        Option(help="What to print: by default a table on a terminal, and CSV elsewhere."),
    ] = None
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Write the rows to a .csv, .tsv, .json, .xlsx or .parquet file."
        ),
    ] = None
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the result in a .png or .svg file.")
    ] = None
    resume: Annotated[
        bool, Option("--resume", help="Go on from where the same command with --out was stopped.")
    ] = False
    quiet: Annotated[bool, Option("--quiet", help="No progress, setup line or notes.")] = False

    def recipe(self) -> tuple[Path, list[str]]:
        """The recipe's path and its overrides. A path may hold `=`, as in `lr=0.1/recipe.yaml`."""
        overrides = self.overrides or []
        self._refuse_expanded(list(filter(None, [self.first, *overrides])))
        if self.first is None:
            return DEFAULT_RECIPE, overrides
        if re.match(r"[\w.-]*=", self.first) and not os.path.isfile(self.first):
            return DEFAULT_RECIPE, [self.first, *overrides]
        return Path(self.first), overrides

    def _refuse_expanded(self, words: list[str]) -> None:
        """A shell that expands the pattern leaves all its matches but the first as arguments."""
        for word in words if self.checkpoints else []:
            if os.path.exists(word) and (word != self.first or self._is_like_checkpoint(word)):
                raise InputError(
                    f"--checkpoints: the shell expanded the pattern, and {word} was left over. "
                    "Put it in quotes, as in --checkpoints 'runs/*.pt'."
                )

    def _is_like_checkpoint(self, word: str) -> bool:
        suffixes = {Path(name).suffix for name in self.checkpoints or [] if os.path.isfile(name)}
        return os.path.isdir(word) or Path(word).suffix in {*suffixes, *_WEIGHT_SUFFIXES}

    def settings(self) -> dict[str, Any]:
        """The options that the user gave, of those that `gradcli.load` takes."""
        return {
            name: value
            for name, value in vars(self).items()
            if value is not None and name not in _OF_THE_COMMAND_LINE
        }
