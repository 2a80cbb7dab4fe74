"""`suspect_labels`: the samples that the model fits worst."""

from collections.abc import Iterator

import numpy as np

from gradcli.analyses.findings.finding import MOST_SAMPLES, Finding, named_samples
from gradcli.loading.samples import Samples


def suspect_labels(
    samples: Samples, positions: np.ndarray, losses: np.ndarray, mistaken: np.ndarray, count: int
) -> Iterator[Finding]:
    """`losses` are means over `count` checkpoints, at one or more of which some were `mistaken`.

    Losses that are all alike, as in an untrained classifier, point at no sample.
    """
    finite = np.isfinite(losses)
    if not finite.any():
        return
    median = np.median(losses[finite])
    suspects = np.flatnonzero(finite & mistaken & (losses > median + abs(median) / 2))
    if not len(suspects):
        return
    worst = suspects[np.argsort(-losses[suspects], kind="stable")[:MOST_SAMPLES]]
    highest = float(losses[worst[0]])
    over = f" on average over {count} checkpoints" if count > 1 else ""
    better = "" if count > 1 else " A mean over training (--checkpoints) ranks them better."
    column = "mean_loss" if count > 1 else "loss"
    advice = (
        f"Highest loss{over}: up to {highest:.3g}, against a median of {median:.3g}. Check their "
        f"labels and contents; sample-grads --sort {column} lists more.{better}"
    )
    where = named_samples(samples, positions[worst].tolist())
    yield Finding("hint", "suspect_labels", where, highest, advice)
