"""`batch_size: auto` against the best fixed size, through the Python API."""

from functools import partial

import gradcli
from tests.benchmarks.markdown import heading, row
from tests.benchmarks.timing import interleaved, seconds
from tests.benchmarks.workloads import WORKLOADS, cases

_SAMPLES = {"mlp": 16384, "cnn": 512, "resnet18": 48, "vit": 96}


def _best_size(timed, start, samples):
    """Double from `start` while that helps, and then halve likewise."""
    times = {start: timed(start)}
    for factor in (2, 0.5):
        size = min(times, key=times.get)
        while (size := int(size * factor)) not in times and 1 <= size < 2 * samples:
            times[size] = timed(size)
            if times[size] > min(times.values()):
                break
    return min(times, key=times.get)


def _compared(analysis, case, start, repeats):
    def timed(size):
        return seconds(partial(analysis, case.problem, batch_size=size), case.device)

    analysis(case.problem, limit=8)
    size = _best_size(timed, min(start, len(case)), len(case))
    timers = {choice: partial(timed, choice) for choice in ("auto", size)}
    auto, fixed = interleaved(timers, repeats).values()
    return auto, size, fixed, auto / fixed


def batch(shell):
    """`batch_size: auto` against the best fixed size (target: at most 1.1)"""
    heading("Workload", "Analysis", "Samples", "Auto (s)", "Best size", "Its time (s)", "Ratio")
    for name, usual in _SAMPLES.items():
        case = cases(name, shell.folder, device=shell.device)(shell.count(usual))
        for analysis in (gradcli.sample_grads, gradcli.variance):
            figures = _compared(analysis, case, WORKLOADS[name].batch, shell.repeats)
            row(name, analysis.__name__, len(case), *figures)
