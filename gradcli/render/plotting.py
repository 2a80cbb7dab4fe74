"""`--plot`: a result's figure as a file. Importing this loads neither matplotlib nor pandas."""

from pathlib import Path
from typing import TYPE_CHECKING

from gradcli.errors import InputError
from gradcli.files import replacing

if TYPE_CHECKING:
    from gradcli.result import Result


def check_plot_suffix(path: Path) -> None:
    """Refuse a file that `write_plot` could not write."""
    if path.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"--plot {path}: unknown file type. End the name in .png or .svg.")


def write_plot(result: "Result", path: Path | str) -> None:
    """Draw every panel of `result` in one figure, as PNG or SVG by the suffix of `path`."""
    path = Path(path)
    check_plot_suffix(path)
    from gradcli.render.figures import drawn, panels_of

    with replacing(path) as scratch:
        format = path.suffix.lower().removeprefix(".")
        scratch.write_bytes(drawn(panels_of(result), format, captions=True))
