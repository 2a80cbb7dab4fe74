"""Turning a run's settings into a device, a dtype, parameters and samples."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor, nn

from gradcli.arguments import parsed_size, require_choice, require_count
from gradcli.errors import InputError, listing
from gradcli.loading.problem import Settings

_DTYPES = ("float32", "float64", "bfloat16", "float16")


def validate(settings: Settings) -> None:
    """Refuse settings that no model could run under."""
    require_choice("mode", settings.mode, ("eval", "train"))
    require_count("seed", settings.seed, 0)
    if settings.batch_size != "auto":
        require_count("batch_size", settings.batch_size)
    if settings.limit is not None:
        require_count("limit", settings.limit)
    if settings.memory is not None:
        parsed_size(settings.memory)


def device_of(settings: Settings) -> torch.device:
    """The device asked for. `auto` is the GPU where there is one."""
    name = str(settings.device)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    family, _, index = name.partition(":")
    if family not in ("cpu", "cuda") or not (name == family or index.isdecimal()):
        raise InputError(f"device: {name!r} is not known. Use auto, cpu, cuda or cuda:N.")
    if family == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no usable GPU was found" if torch.version.cuda else "this torch build has no CUDA"
        raise InputError(f"device: {name} was asked for, but {cause}. Use --device cpu.")
    count = torch.cuda.device_count()
    if index and int(index) >= count:
        raise InputError(f"device: there is no {name}. Use cuda:0 to cuda:{count - 1}.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def own_dtype(model: nn.Module) -> torch.dtype:
    """The floating-point type that most of the model's weights have."""
    sizes: dict[torch.dtype, int] = {}
    for parameter in model.parameters():
        if parameter.is_floating_point() or parameter.is_complex():
            dtype = parameter.dtype.to_real()
            size = 1 if nn.parameter.is_lazy(parameter) else parameter.numel()
            sizes[dtype] = sizes.get(dtype, 0) + size
    return max(sizes, key=lambda dtype: sizes[dtype], default=torch.float32)


def dtype_of(settings: Settings, model: nn.Module) -> torch.dtype:
    """The dtype asked for, or else the model's own."""
    if settings.dtype is None:
        return own_dtype(model)
    name = str(settings.dtype).removeprefix("torch.")
    require_choice("dtype", name, _DTYPES)
    return getattr(torch, name)


def parameters_of(settings: Settings, model: nn.Module) -> dict[str, Tensor]:
    """The trainable parameters that the patterns select, in `named_parameters()` order.

    A tied weight is listed under its first name, and matched by any of its names.
    """
    chosen = settings.params
    if not isinstance(chosen, Mapping):
        chosen = {"include": chosen}
    for key in chosen:
        require_choice("params", key, ("include", "exclude"))
    include, exclude = (
        [patterns] if isinstance(patterns, str) else list(patterns)
        for patterns in (chosen.get("include", "*"), chosen.get("exclude", ()))
    )
    trainable = [
        (name, parameter)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.requires_grad and parameter.numel()
    ]
    if not trainable:
        raise InputError("model: it has no trainable parameters. Set requires_grad on some.")

    def matches(pattern: str) -> set[int]:
        return {id(parameter) for name, parameter in trainable if fnmatchcase(name, pattern)}

    for pattern in include:
        if not matches(pattern):
            raise InputError(
                f"params: {pattern!r} matches no trainable parameter. "
                f"Use a pattern for names such as {listing([name for name, _ in trainable], 4)}."
            )
    kept = set().union(*map(matches, include)).difference(*map(matches, exclude))
    if not kept:
        raise InputError("params: no parameter is left. Widen `include` or narrow `exclude`.")
    return {name: p for name, p in model.named_parameters() if id(p) in kept}


def positions_of(settings: Settings, available: int) -> np.ndarray:
    """All positions, or a seeded random subset of `limit` of them, in dataset order."""
    if settings.limit is None or settings.limit >= available:
        return np.arange(available)
    return np.sort(np.random.default_rng(settings.seed).choice(available, settings.limit, False))
