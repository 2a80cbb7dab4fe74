"""A row of `doctor`'s table, and how it names samples."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from gradcli.errors import listing
from gradcli.loading.samples import Samples

Severity = Literal["error", "warning", "hint"]
SEVERITIES = get_args(Severity)
MOST_SAMPLES = 10
"""How many samples a finding names."""


class Finding(NamedTuple):
    """`value` is the number that the check judged. `advice` states it, and then what to try."""

    severity: Severity
    check: str
    where: str
    value: float
    advice: str


def named_samples(samples: Samples, positions: Sequence[int]) -> str:
    """Such as "samples 3 (id a), 7 (id b)"."""
    names = [str(position) for position in positions]
    for place, label in enumerate(samples.describe(positions[:MOST_SAMPLES]).get("id", ())):
        names[place] += f" (id {label})"
    return f"sample{'s' * (len(names) > 1)} {listing(names, MOST_SAMPLES)}"
