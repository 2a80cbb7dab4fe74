"""Building a recipe's model: from the user's code, from Hugging Face, or from timm."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gradcli.errors import InputError, suggestion
from gradcli.loading import hub, pickles
from gradcli.loading.calls import check_arguments
from gradcli.loading.checkpoints import load_checkpoint
from gradcli.loading.extras import require
from gradcli.loading.hub import load_tokenizer
from gradcli.loading.inputs import hub_model

__all__ = ["LoadedModel", "from_factory", "from_hub", "from_timm", "load_tokenizer"]

Transform = Callable[[Any], Tensor]


@dataclass
class LoadedModel:
    """A model, and what it knows about the data that it takes.

    Attributes:
        notes: What the user should know about where the weights came from.
        hub_task: For a Hugging Face model: causal_lm, masked_lm, seq2seq, text_classification,
            token_classification or image_classification.
        labels: The name of each output class, where the model has names for them.
        tokenizer: Loads the model's own tokenizer.
        max_length: The most tokens that the model has positions for.
        preprocess: Loads the function that turns a PIL image into the model's input.
    """

    module: nn.Module
    notes: list[str] = field(default_factory=list)
    hub_task: str | None = None
    labels: list[str] | None = None
    tokenizer: Callable[[], Any] | None = None
    max_length: int | None = None
    preprocess: Callable[[], Transform] | None = None


def from_factory(
    factory: Callable[..., Any], args: dict[str, Any], checkpoint: Path | None, trust_pickle: bool
) -> LoadedModel:
    """Call a function or an `nn.Module` class with `args`, and load any checkpoint into the result.

    torchvision's models come this way, as in `torchvision.models:resnet18`.
    """
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(
            f"model.factory: this is an instance of {type(factory).__name__}. "
            "Name a function that returns the model, or an nn.Module class."
        )
    check_arguments(factory, args, "model.args")
    from_torchvision = str(getattr(factory, "__module__", "")).startswith("torchvision.")
    try:
        module = factory(**args)
    except TypeError as error:
        # A factory that takes **kwargs passes them on, so its signature does not show what fits.
        key = hub.rejected_argument(error, args)
        if key is None:
            raise
        raise InputError(f"model.args.{key}: the model has no such argument. Remove it.") from None
    if not isinstance(module, nn.Module):
        raise InputError(
            f"model.factory: it returned {type(module).__name__}. It must return an nn.Module."
        )
    if checkpoint is not None:
        notes = load_checkpoint(module, checkpoint, trust_pickle)
    elif from_torchvision and (args.get("weights") or args.get("pretrained")):
        notes = []
    else:
        notes = [
            "No checkpoint was given: the weights are untrained, unless the factory loads its own."
        ]
    core = hub_model(module)
    if core is None:
        return LoadedModel(module, notes)
    return _described(module, notes, hub.task_of(core), core.name_or_path, {})


def from_hub(
    name: str,
    task: str | None,
    adapter: str | None,
    args: dict[str, Any],
    checkpoint: Path | None,
    dtype: str | None,
    trust_pickle: bool,
) -> LoadedModel:
    """Load a Hugging Face model.

    Args:
        name: A hub id, or a folder written by `save_pretrained` (of a model or a PEFT adapter).
        task: Chooses the head. If None, it is read from the adapter's or the model's config.
            Spellings such as `text-classification`, `text-generation` and `fill-mask` work too.
        adapter: A PEFT adapter's id or folder. Its weights are trainable and the rest frozen.
        args: Passed to `from_pretrained`, such as `revision` or `num_labels`. Code from the
            model's repository runs only with `trust_remote_code: true`.
        checkpoint: Weights in place of the model's own: a state dict in any form that a
            checkpoint may take, or a folder written by `save_pretrained` or a Trainer.
        dtype: The weights' dtype; float32 if None, whatever they are stored in.
    """
    folder = hub.saved_folder(checkpoint)
    weights = name
    if folder is not None and hub.is_adapter(folder):
        adapter = folder
    elif folder is not None:
        weights = folder
    if hub.is_adapter(name):
        adapter = adapter or name
        name = hub.adapter_config(name).base_model_name_or_path
        weights = weights if weights == folder else name
    task = hub.chosen_task(task, weights, adapter, args)
    with pickles.governed(trust_pickle):
        module, fresh = hub.load_model(
            weights, task, args, dtype, trust_pickle, strict=weights == folder
        )
        if adapter is not None:
            module, fresh = hub.with_adapter(module, adapter, fresh)
    if checkpoint is not None and folder is None:
        notes = load_checkpoint(module, checkpoint, trust_pickle)
    else:
        notes = hub.fresh_notes(name, fresh)
    home = next((home for home in (adapter, folder) if home and hub.has_processor(home)), name)
    return _described(module, notes, task, home, hub.download_options(args))


def from_timm(
    name: str, args: dict[str, Any], checkpoint: Path | None, trust_pickle: bool
) -> LoadedModel:
    """Load a timm model, named like `resnet18.a1_in1k` or `timm/resnet18.a1_in1k`.

    It has its pretrained weights unless there is a checkpoint or `args` has `pretrained: false`.
    The other `args` go to `timm.create_model`.
    """
    timm = require("timm", "vision")
    name = name.removeprefix("timm/")
    if "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        nearest = suggestion(name.partition(".")[0], timm.list_models())
        raise InputError(f"model.timm: timm has no model {name!r}. {nearest}")
    options = {"pretrained": checkpoint is None} | args
    with (
        hub.failures("model.timm", name, args),
        hub.no_download_bars(),
        pickles.governed(trust_pickle),
    ):
        module = timm.create_model(name, **options)
    config = module.pretrained_cfg
    new_head = module.num_classes not in (0, config.get("num_classes"))
    notes = []
    if checkpoint is not None:
        notes = load_checkpoint(module, checkpoint, trust_pickle)
    elif not options["pretrained"]:
        notes = ["The weights are untrained: there is no checkpoint, and pretrained is false."]
    elif new_head:
        notes = hub.fresh_notes(name, [str(config.get("classifier"))])
    loaded = LoadedModel(module, notes, labels=None if new_head else config.get("label_names"))
    if args.get("in_chans", 3) == 3:
        loaded.preprocess = cache(partial(_timm_transform, timm, module, args.get("img_size")))
    return loaded


def _timm_transform(timm: Any, module: nn.Module, size: Any) -> Transform:
    sides = (size, size) if isinstance(size, int) else size
    overrides = {"input_size": (3, *sides)} if size else {}
    transform = timm.data.create_transform(**timm.data.resolve_data_config(overrides, model=module))
    return lambda image: transform(image.convert("RGB"))


def _described(
    module: nn.Module, notes: list[str], task: str | None, home: str, options: dict[str, Any]
) -> LoadedModel:
    """A Hugging Face model, whose tokenizer or image processor is in `home`."""
    core = hub_model(module)
    loaded = LoadedModel(module, notes, task)
    if task is not None and task.endswith("classification"):
        loaded.labels = hub.label_names(core.config)
    if core.main_input_name == "pixel_values":
        if home:
            loaded.preprocess = cache(partial(hub.load_image_processor, home, **options))
    else:
        loaded.max_length = hub.position_count(core)
        if home:
            loaded.tokenizer = cache(partial(load_tokenizer, home, **options))
    return loaded
