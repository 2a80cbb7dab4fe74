"""`checkpoints`: one run of an analysis per checkpoint."""

import copy
import inspect
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec

import pandas as pd
from torch import nn

from gradcli import randomness
from gradcli.analyses.influence import Ranking, require_no_mean
from gradcli.engine.borrow import borrowed, state_of
from gradcli.errors import InputError, counted, listing
from gradcli.files import check_distinct, check_writable
from gradcli.loading.checkpoints import load_checkpoint
from gradcli.loading.hub import saved_folder
from gradcli.loading.problem import Problem, Progress
from gradcli.loading.series import Checkpoints, find_checkpoints, saved_files
from gradcli.loading.tensor_files import read_tensors
from gradcli.result import Result

P = ParamSpec("P")

_QUICK_TO_LOAD = 32 * 2**20  # bytes
_FOLDER_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def swept(analysis: Callable[P, Result]) -> Callable[P, Result]:
    """Make `analysis` a public one: it takes `checkpoints`, and its result carries its name."""
    signature, name = inspect.signature(analysis), analysis.__name__.replace("_", "-")

    @wraps(analysis)
    def public(*args: P.args, **kwargs: P.kwargs) -> Result:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        arguments |= arguments.pop("options", {})
        problem = arguments["problem"]
        inherited = problem.settings.checkpoints if isinstance(problem, Problem) else None
        checkpoints = arguments.pop("checkpoints", inherited)
        if checkpoints is None or not isinstance(problem, Problem):
            require_no_mean(arguments.get("sort"))
            result = analysis(*args, **kwargs)
        elif name == "sample-grads" and arguments.get("clip") is None:
            ranking = Ranking(arguments.get("sort"), arguments.get("top"))
            arguments |= {"sort": ranking.within, "top": None}
            result = ranking.applied(_sweep(analysis, arguments, checkpoints))
        else:
            result = _sweep(analysis, arguments, checkpoints)
        result.analysis = name
        return result

    return public


def each_checkpoint(
    problem: Problem, checkpoints: Checkpoints
) -> Generator[tuple[str, Problem], None, None]:
    """Each checkpoint's label, and the problem with its weights, in natural order.

    They share the data. Each holds only until the next is asked for, and the model is as it was
    once the iterator is spent or closed.
    """
    paths = find_checkpoints(checkpoints)
    if any(map(nn.parameter.is_lazy, state_of(problem.model))):
        raise InputError("model: a lazy layer has no weights yet. Call the model once.")
    for path in list(paths.values())[1:]:
        _try_early(problem, path)
    for label, path in paths.items():
        view = copy.copy(problem)
        with _weights(problem, path) as (view.model, notes):
            view.weight_notes = []
            view.notes = [
                *(note.replace(f"{path.name}: ", "Checkpoint: ", 1) for note in notes),
                *(note for note in problem.notes if note not in problem.weight_notes),
            ]
            progress = problem.settings.progress
            view.settings = replace(
                problem.settings,
                checkpoints=None,
                progress=progress and partial(_staged, progress, label),
            )
            yield label, view
        view.model = problem.model  # a rebuilt model is freed before the next one loads


def joined(results: Mapping[str, Result]) -> Result:
    """One result from those of each checkpoint, by label. Its summary is that of the last."""
    tables = {label: result.table for label, result in results.items()}
    table = pd.concat(tables, names=["checkpoint"]).reset_index(0).reset_index(drop=True)
    label, last = list(results.items())[-1]
    return replace(
        last,
        table=table,
        setup=f"{last.setup}, {counted(len(results), 'checkpoint')}",
        summary=[f"At {label}: {' '.join(last.summary)}"] if last.summary else [],
        notes=_notes_once(results),
    )


def _sweep(
    analysis: Callable[..., Result], arguments: dict[str, Any], checkpoints: Checkpoints
) -> Result:
    paths = find_checkpoints(checkpoints)
    saves = saved_files(arguments["save"], paths) if arguments.get("save") else {}
    check_distinct([("--save", path) for path in saves.values()], paths.values())
    for path in saves.values():
        check_writable(path)
    results = {}
    with closing(each_checkpoint(arguments["problem"], paths.values())) as problems:
        for label, problem in problems:
            own = {"problem": problem} | ({"save": saves[label]} if saves else {})
            try:
                results[label] = analysis(**arguments | own)
            except Exception as error:
                if results or not isinstance(error, InputError):
                    error.add_note(f"This was at the checkpoint {label}.")
                raise
    result = joined(results)
    if saves:
        result.notes.append(f"Saved a file per checkpoint: {listing(list(saves.values()), 3)}.")
    return result


@contextmanager
def _weights(problem: Problem, path: Path) -> Iterator[tuple[nn.Module, list[str]]]:
    """A model with the weights in `path`, and the notes on loading them."""
    if problem.rebuild is not None and saved_folder(path):
        with randomness.preserved():
            randomness.reseed(problem.settings.seed, 0)
            loaded = problem.rebuild(path)
        yield loaded.module, loaded.notes
        return
    if path.is_dir():
        path = next((path / name for name in _FOLDER_WEIGHTS if (path / name).is_file()), path)
    model = problem.model
    with borrowed(model, lambda tensor: tensor):
        for tensor in state_of(model):
            # A checkpoint overwrites every parameter, so those of a disposable model need no copy.
            if tensor.is_leaf and not (problem.disposable and isinstance(tensor, nn.Parameter)):
                tensor.data = tensor.data.clone()
        yield model, load_checkpoint(model, path, problem.trust_pickle)


def _try_early(problem: Problem, path: Path) -> None:
    """Refuse a bad checkpoint before time goes into the others, where that is quick to tell."""
    if path.is_dir():
        if not saved_folder(path) and not any((path / n).is_file() for n in _FOLDER_WEIGHTS):
            raise InputError(
                f"{path}: this folder holds no saved model. Match the checkpoints alone, "
                "as in 'runs/*.pt'."
            )
    elif path.is_file() and path.stat().st_size < _QUICK_TO_LOAD:
        with _weights(problem, path):
            pass
    elif not zipfile.is_zipfile(path):  # an archive that was cut short is none
        read_tensors(path, problem.trust_pickle)


def _staged(progress: Progress, label: str, stage: str, done: int, total: int) -> None:
    progress(f"{label}: {stage}", done, total)


def _notes_once(results: Mapping[str, Result]) -> list[str]:
    """Each note once, saying where it holds unless that is everywhere."""
    alike: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for label, result in results.items():
        for note in result.notes:
            wording, repeat = re.sub(r"[0-9][0-9.,e+\- ]*(and [0-9,]+ more)?", "", note), 0
            while label in alike[wording, repeat]:
                repeat += 1
            alike[wording, repeat][label] = note
    notes = []
    for found in alike.values():
        label, note = next(reversed(found.items()))
        if len(set(found.values())) > 1:
            note = f"At {label}: {note} Likewise at {listing(list(found)[:-1], 3)}."
        elif len(found) < len(results):
            note = f"At {listing(list(found), 3)}: {note}"
        notes.append(note)
    return notes
