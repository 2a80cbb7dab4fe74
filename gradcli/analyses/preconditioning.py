"""Choosing TrAct's layers, and running a gradient analysis under them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import cast

from torch import Tensor, nn

from gradcli.analyses.grouping import ROOT
from gradcli.analyses.running import analyse
from gradcli.analyses.screening import require_some
from gradcli.engine.engine import Engine
from gradcli.errors import InputError, listing, suggestion
from gradcli.layers.rows import Layer, matrix_shape
from gradcli.layers.tract import DEFAULT_LAMBDA, TrAct, torch_class
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result

# The most elements in a layer's C: 2 GiB.
_LARGEST_MOMENT = 1 << 28


def analyse_gradients(
    problem: Problem,
    options: Options,
    body: Callable[[Engine], Result],
    per_sample: bool = True,
    minibatches: bool = False,
) -> Result:
    """`analyse`, under the problem's `tract` section and the model's own `TrAct` layers.

    With `minibatches`, C is left to `Draws`, which fits it to each draw.
    """

    def preconditioned(engine: Engine) -> Result:
        lambdas = stated_lambdas(engine, problem)
        layers = {name: layer_named(engine, name) for name in lambdas}
        layers = {name: layer for name, layer in layers.items() if weights_of(engine, layer)}
        engine.tract.lambdas = lambdas
        with engine.tract.holding(layers):
            if layers and not minibatches:
                engine.tract.apply(whole_moments(engine, layers))
                engine.probe(engine.batches.behaviour, engine.batches.most, per_sample)
            result = body(engine)
        _require_seen(engine, layers)
        if layers:
            which = listing([f"{name} (lambda {lambdas[name]:g})" for name in layers])
            source = "each minibatch" if minibatches else "all the samples analysed"
            result.notes.append(f"The weight gradient of {which} is TrAct's, with C from {source}.")
        if unused := [name for name in lambdas if name not in layers]:
            result.notes.append(
                f"TrAct changes nothing for {listing(unused)}: the weight is frozen or left out."
            )
        return result

    return analyse(problem, options, preconditioned, per_sample)


def stated_lambdas(engine: Engine, problem: Problem) -> dict[str, float]:
    """λ by layer, from the model's own `TrAct` layers and then the problem's `tract` section."""
    modules = engine.session.model.named_modules()
    lambdas = {name or ROOT: module.lam for name, module in modules if isinstance(module, TrAct)}
    if problem.tract is not None:
        given, lam = problem.tract
        name = first_layer(engine) if given is None else own_name(engine, given)
        lambdas[name] = lam or lambdas.get(name, DEFAULT_LAMBDA)
    return lambdas


def _candidates(engine: Engine) -> dict[nn.Module, str]:
    modules = engine.session.model.named_modules()
    return {module: name or ROOT for name, module in modules if isinstance(module, Layer)}


def first_layer(engine: Engine) -> str:
    """The first Linear or convolutional layer that the model calls."""
    names, called = _candidates(engine), []
    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(lambda m, _: called.append(m)))
        engine.batches.run(engine.session.positions[:2], lambda _: None)
    if not called:
        raise InputError(
            "tract: the model calls no Linear, Conv1d, Conv2d or Conv3d, the layers that TrAct "
            "is for. Analyse it without TrAct."
        )
    return names[called[0]]


def own_name(engine: Engine, given: str) -> str:
    """The first name of a module that can have several."""
    model = engine.session.model
    modules = {name or ROOT: m for name, m in model.named_modules(remove_duplicate=False)}
    if (given or ROOT) not in modules:
        valid = _candidates(engine).values() or modules
        raise InputError(f"tract: the model has no layer {given!r}. {suggestion(given, valid)}")
    return next(name for name, module in modules.items() if module is modules[given or ROOT])


def layer_named(engine: Engine, name: str) -> Layer:
    """The module, if TrAct can be applied to it."""
    module = engine.session.model.get_submodule("" if name == ROOT else name)
    torch_class(module, f"tract: {name}")
    groups, width = matrix_shape(cast(Layer, module))
    if groups * width**2 > _LARGEST_MOMENT:
        raise InputError(
            f"tract: {name} has {width:,} inputs, and their C would take "
            f"{groups * width**2 / 2**27:.1f} GiB. Choose a narrower layer."
        )
    return cast(Layer, module)


def weights_of(engine: Engine, layer: Layer) -> list[str]:
    """The parameters under study that make up the layer's weight."""
    own = {id(p) for name, p in layer.named_parameters() if "bias" not in name.split(".")}
    return [name for name, p in engine.session.parameters.items() if id(p) in own]


def whole_moments(engine: Engine, layers: Mapping[str, Layer]) -> dict[str, Tensor]:
    """Each held layer's C over all the samples analysed."""
    positions, _ = engine.usable()
    require_some(len(positions))
    moments = engine.tract.moments(positions)
    _require_seen(engine, layers)
    return moments


def _require_seen(engine: Engine, layers: Iterable[str]) -> None:
    for name in layers:
        if name not in engine.tract.seen:
            raise InputError(
                f"tract: no finite loss depends on a call of {name}. Choose a layer that the "
                "model calls, not one whose weight it only reads."
            )
