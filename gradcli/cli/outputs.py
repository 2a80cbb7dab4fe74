"""The files that a run writes: checked before it starts, and written once it has a result."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from gradcli.cli.options import Shared
from gradcli.errors import InputError
from gradcli.files import check_distinct, check_writable, replacing, unwritten
from gradcli.loading.series import saved_files
from gradcli.recipe import Recipe
from gradcli.recipe.references import Reference
from gradcli.record import record_beside
from gradcli.render import formats

if TYPE_CHECKING:
    import pandas as pd


def check_outputs(
    shared: Shared, save: Path | None, inputs: list[Path], checkpoints: dict[str, Path]
) -> None:
    """Refuse a file of unknown type, one that cannot be written, and one that the run needs."""
    outputs = []
    if shared.out:
        formats.check_suffix(shared.out)
        if shared.format in ("csv", "json") and shared.out.suffix.lower() != f".{shared.format}":
            raise InputError(
                f"--format {shared.format} does not agree with --out {shared.out}. "
                "Leave --format out: the file's suffix sets its format."
            )
        outputs += [("--out", shared.out), ("--out", record_beside(shared.out))]
    if shared.plot:
        from gradcli.render.plotting import check_plot_suffix

        check_plot_suffix(shared.plot)
        outputs.append(("--plot", shared.plot))
    if save:
        saves = saved_files(save, checkpoints).values() if checkpoints else [save]
        outputs += [("--save", path) for path in saves]
    check_distinct(outputs, inputs)
    for _, path in outputs:
        check_writable(path)


def write_table(table: "pd.DataFrame", path: Path, record: str) -> None:
    """Write the table and its record, both or neither. Rows that a sheet cannot hold go to CSV."""
    if path.suffix.lower() == ".xlsx":
        from gradcli.render.spreadsheet import misfit

        if reason := misfit(table):
            names = (path.with_suffix(f".{n}.csv" if n > 1 else ".csv") for n in count(1))
            spare = next(name for name in names if not name.exists())
            write_table(table, spare, record)
            raise InputError(
                f"--out {path}: {reason}. The table was written to {spare} instead. "
                "Use .csv or .parquet for a result of this size."
            )
    with replacing(record_beside(path)) as note, replacing(path) as scratch, writing(path):
        formats.write_file(table, scratch)
        note.write_text(record, encoding="utf-8")


@contextmanager
def writing(place: Path | str) -> Iterator[None]:
    """Word a failure to write to `place`."""
    try:
        yield
    except BrokenPipeError:
        pass  # a reader such as `head` has all that it wants
    except OSError as error:
        raise unwritten(place, error) from None


def files_of(recipe: Recipe) -> Iterator[Path]:
    """The files and folders that the recipe names."""
    for section in filter(None, (recipe.model, recipe.data, recipe.loss)):
        for _, value in section:
            file = value.file if isinstance(value, Reference) else value
            if isinstance(file, Path):
                yield file
