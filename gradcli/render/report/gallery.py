"""The samples that a report shows, and their pictures."""

import base64
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from gradcli.render.figures import last_checkpoint

_HARDEST, _WORST = 12, 6
_SIDE = 192
_MOST_CHARACTERS = 400
_FACTS = ("target", "prediction", "tokens", "loss", "grad_norm", "mean_loss", "self_influence")


@dataclass
class Card:
    """One sample. It has a `picture` (a data address), a `text` or `values`."""

    sample: int
    id: Any
    facts: dict[str, Any]
    picture: str = ""
    text: str = ""
    values: dict[str, float] = field(default_factory=dict)


def galleries(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """From the table of `sample-grads`, the rows to show under each heading.

    A sweep ranks by the means over its checkpoints. What is not a number ranks first.
    """
    rows = last_checkpoint(table)
    swept = "self_influence" in rows

    def highest(column: str, count: int) -> pd.DataFrame:
        ranked = rows.sort_values(column, ascending=False, kind="stable", na_position="first")
        return ranked.head(count)

    hardest = highest("self_influence" if swept else "grad_norm", _HARDEST)
    worst = highest("mean_loss" if swept else "loss", _WORST)
    others = worst[~worst["sample"].isin(hardest["sample"])]
    when = ", over all checkpoints" if swept else ""
    found = {f"The samples that pull hardest{when}": hardest}
    return found | ({f"Other samples of high loss{when}": others} if len(others) else {})


def card(row: dict[Any, Any], preview: np.ndarray | str | dict[str, float]) -> Card:
    facts = {name.replace("_", " "): row[name] for name in _FACTS if name in row}
    made = Card(row["sample"], row.get("id"), facts)
    if isinstance(preview, str):
        made.text = preview[:_MOST_CHARACTERS] + ("…" if len(preview) > _MOST_CHARACTERS else "")
    elif isinstance(preview, dict):
        made.values = preview
    else:
        image, file = Image.fromarray(preview), io.BytesIO()
        image.thumbnail((_SIDE, _SIDE))
        image.save(file, "png")
        made.picture = data_address(file.getvalue(), "image/png")
    return made


def data_address(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
