"""A recipe for the user's own model and data."""

import os
from pathlib import Path
from typing import Any, get_args

from gradcli import randomness
from gradcli.errors import InputError, suggestion
from gradcli.loading.tensor_files import read_tensors
from gradcli.recipe.decoding import user_path
from gradcli.recipe.references import Reference
from gradcli.recipe.schema import DataSection, LossName, known_encoding
from gradcli.starting import data as sources
from gradcli.starting import finding, hub_model, losses
from gradcli.starting.columns import describe_table
from gradcli.starting.draft import Draft
from gradcli.starting.facts import Facts
from gradcli.starting.own_model import adopt, fit_own_model


def draft_recipe(
    folder: Path,
    model: str,
    data: str,
    checkpoint: str | None,
    target: str | None,
    loss: str | None,
    encoding: str | None,
    trust_pickle: bool,
) -> Draft:
    """The arguments are those of `init`; `folder` is where the recipe will be."""
    draft = Draft(folder)
    if model.endswith(".py"):
        model = finding.only_model(_existing(model, "--model"))
    data_code = _code(draft, "data", data)
    source = "factory" if data_code else sources.source_of(data)
    if target is not None and source in ("factory", "images", "text"):
        raise InputError(f"--target: {data} has no columns to choose from. Leave it out.")
    if encoding is not None:
        _encoding(draft, encoding, source)
    if loss is not None and not _code(draft, "loss", loss):
        if loss not in get_args(LossName):
            raise InputError(
                f"--loss: there is no {loss!r}. {suggestion(loss, get_args(LossName))}"
            )
        draft.state("loss", loss)
    code = _code(draft, "model", model)
    kind = "factory" if code else _library(draft, model, source)
    if checkpoint is not None:
        draft.state("model.checkpoint", draft.path(_existing(checkpoint, "--checkpoint")))
    task, config = None, None
    if kind == "hf":
        task, config = hub_model.saved_task(draft, os.path.expanduser(model))

    output, settled = None, None
    with randomness.preserved():
        randomness.reseed(0)
        if data_code:
            facts = sources.describe_factory(draft, data_code)
        else:
            wanted = "causal_lm" if loss == "causal_lm" else task
            facts = _describe(draft, source, data, target, wanted, kind == "hf", trust_pickle)
        if code:
            held = read_tensors(user_path(checkpoint), trust_pickle) if checkpoint else None
            output = fit_own_model(draft, code.resolve(), facts, held)
        elif kind == "timm":
            hub_model.fit_timm_model(draft, draft.values["model.timm"], facts)
        else:
            settled = hub_model.fit_hub_model(draft, task, config, facts)
    if not code and source != "images" and facts.forms:
        adopt(draft, facts.forms[0])
    if loss is None and settled:
        draft.guess("loss", settled, "the loss of the model's task")
    elif loss is None:
        draft.guess("loss", *losses.guess_loss(facts.target, output))
    losses.order_classes(draft, facts.target, output)
    _offer_more(draft)
    return draft


def _existing(given: str, option: str) -> str:
    if not os.path.exists(os.path.expanduser(given)):
        raise InputError(f"{option}: there is no file {given}. Check the path.")
    return given


def _encoding(draft: Draft, name: str, source: str) -> None:
    if "encoding" not in DataSection.KEYS_OF_SOURCE[source]:
        raise InputError("--encoding: this goes with a file of text only. Leave it out.")
    try:
        draft.state("data.encoding", known_encoding(name))
    except ValueError as error:
        raise InputError(f"--encoding: {error}") from None


def _code(draft: Draft, section: str, given: str) -> Reference | None:
    """If `given` names code, make that the section's factory."""
    reference = Reference.parse(given, Path.cwd(), f"--{section}")
    if reference is None or given.startswith("timm:"):
        return None
    module = reference.module
    if reference.file:
        module = draft.path(_existing(module, reference.place))
    draft.state(f"{section}.factory", f"{module}:{reference.name}")
    return reference


def _library(draft: Draft, model: str, source: str) -> str:
    """Name a model that is not the user's own code. Returns `hf` or `timm`."""
    path = os.path.expanduser(model)
    if os.path.isfile(path):
        raise InputError(
            f"--model {model}: this is a file, not code. Name the class, as in model.py:Net, and "
            "give any weights as --checkpoint."
        )
    if os.path.isdir(path) or model.startswith((".", "/", "~")):
        draft.state("model.hf", draft.path(_existing(model, "--model")))
        return "hf"
    if model.startswith(("timm/", "timm:")):
        draft.state("model.timm", model[len("timm/") :])
        return "timm"
    if "/" not in model and source in ("images", "tensors", "factory"):
        draft.guess("model.timm", model, "a Hugging Face id would start with its owner")
        return "timm"
    draft.state("model.hf", model, "the first run downloads it")
    return "hf"


def _describe(
    draft: Draft,
    source: str,
    given: str,
    target: str | None,
    task: str | None,
    hub: bool,
    trust_pickle: bool,
) -> Facts:
    draft.state(f"data.{source}", draft.path(given))
    path = user_path(given)
    match source:
        case "images":
            return sources.describe_images(draft, path)
        case "text":
            return sources.describe_text(draft, path)
        case "tensors":
            return sources.describe_tensors(draft, path, target, trust_pickle)
        case _:
            return describe_table(draft, source, path, target, task, hub)


def _offer_more(draft: Draft) -> None:
    offers: dict[str, tuple[Any, str]] = {
        "model.checkpoint": ("runs/best.pt", "your trained weights"),
        "model.mode": ("train", "turns on dropout and batch statistics"),
        "data.limit": (1024, "a seeded random subset, for a quicker answer"),
        "params": ({"exclude": ["*bias*"]}, "patterns on parameter names"),
        "device": ("cpu", "by default a GPU, if there is one"),
    }
    for key, offer in offers.items():
        draft.offer(key, *offer)
