"""The `model` section for the user's own code: built and called until its arguments fit."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.loading.items import is_real, leaves, mapped
from gradcli.loading.samples import Batch
from gradcli.starting import arguments
from gradcli.starting.arguments import Guesses
from gradcli.starting.draft import Draft
from gradcli.starting.facts import Facts, Form

_REASONS = {
    "shape": "the model runs on this shape",
    "inputs": "what the model is called with",
    "size": "in pixels",
    "mean": "subtracted from pixels in 0 to 1: use that of training",
    "std": "then divides them",
}


def fit_own_model(draft: Draft, factory: Callable[..., Any], facts: Facts, held: Any) -> Any:
    """Settle the arguments and the form of the data. Returns the output, or None if none ran.

    `held` is the contents of the checkpoint, if there is one.
    """
    options = arguments.from_names(factory, facts)
    if held is not None:
        fitted = (arguments.from_checkpoint(factory, start, held) for start in options)
        options = next(([guesses] for guesses in fitted if guesses is not None), options)
    runs = [run for guesses in options if (run := _first_run(factory, guesses, facts))]
    unproven = options[0], next(iter(facts.forms), None), None
    guesses, form, output = max(runs, key=lambda run: _suits(run[2], facts), default=unproven)
    for name, (value, reason) in guesses.items():
        draft.guess(f"model.args.{name}", value, reason)
    if form:
        adopt(draft, form)
    if facts.is_text:
        draft.guess("data.tokenizer", "bytes", "or a Hugging Face id, or FILE.py:FUNCTION")
        draft.offer("data.max_length", 128, "longer texts are cut")
    return output


def adopt(draft: Draft, form: Form) -> None:
    for key, value in form.keys.items():
        draft.guess(f"data.{key}", value, _REASONS[key])


def _first_run(
    factory: Callable[..., Any], guesses: Guesses, facts: Facts
) -> tuple[Guesses, Form, Tensor] | None:
    # A wrong guess fails in any way. The trial of the finished recipe reports what remains.
    with suppress(Exception):
        model = factory(**arguments.values(guesses)).eval()
        for form in facts.forms:
            with suppress(Exception):
                if len(output := _output(model, form.batch)) == form.batch.size:
                    return guesses, form, output
    return None


@torch.no_grad()
def _output(model: nn.Module, batch: Batch) -> Tensor:
    weight = next(model.parameters())
    args, kwargs = mapped(
        lambda part: part.to(weight) if is_real(part) else part, (batch.args, batch.kwargs)
    )
    output = model(*args, **kwargs)
    return leaves(getattr(output, "logits", output))[0]


def _suits(output: Tensor, facts: Facts) -> bool:
    return facts.target is None or facts.target.outputs in output.shape[1:]
