"""The files of a report, written all together or not at all."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

from gradcli.errors import InputError
from gradcli.files import check_distinct, check_writable, replacing, unwritten
from gradcli.render.formats import write_file

PAGE, RECORD = "index.html", "record.json"
TABLES = (
    *("doctor", "grads", "sample-grads", "variance"),
    *("snr", "noise-scale", "hessian-diag", "jacobian"),
)

_SIGNATURE = b'<meta name="generator" content="gradcli">'


def check_folder(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuse a folder that cannot be written, or where a file would replace one of `inputs`."""
    if folder.is_dir():
        paths = [folder / name for name in (PAGE, RECORD, *(f"{key}.csv" for key in TABLES))]
        check_distinct([("--out", path) for path in paths], inputs)
        for path in paths:
            check_writable(path)
    elif os.path.lexists(folder):
        raise InputError(f"--out {folder}: this is not a folder. Name one, such as report.")
    elif folder.suffix.lower() in (".html", ".csv"):
        raise InputError(f"--out {folder}: a report is a folder. Name one, such as {folder.stem}.")
    else:
        check_writable([path for path in (folder, *folder.parents) if not os.path.exists(path)][-1])


def write_folder(folder: Path, html: str, tables: Mapping[str, pd.DataFrame], record: str) -> None:
    """Replace the report in `folder`. No file is put in place until all are written.

    A table that an earlier report's page links to and this one lacks is removed.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = (folder / PAGE).read_bytes() if (folder / PAGE).is_file() else b""
        with ExitStack() as stack:
            for name, text in ((PAGE, html), (RECORD, record)):
                stack.enter_context(replacing(folder / name)).write_text(text, encoding="utf-8")
            for key, table in tables.items():
                write_file(table, stack.enter_context(replacing(folder / f"{key}.csv")))
        for key in TABLES:
            if (
                key not in tables
                and _SIGNATURE in earlier
                and f'href="{key}.csv"'.encode() in earlier
            ):
                (folder / f"{key}.csv").unlink(missing_ok=True)
    except OSError as error:
        raise unwritten(folder, error) from None
