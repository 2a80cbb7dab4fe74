"""Building the parts that a checked recipe names."""

from functools import partial
from pathlib import Path

from gradcli import randomness
from gradcli.loading.calls import check_arguments
from gradcli.loading.models import LoadedModel, from_factory, from_hub, from_timm
from gradcli.loading.problem import Options, Problem, Settings
from gradcli.loading.sources import Request, read_samples
from gradcli.recipe import Recipe
from gradcli.recipe.schema import DataSection, LossSection, ModelSection


def assemble(recipe: Recipe, trust_pickle: bool, options: Options) -> Problem:
    """Each factory starts from the seed, so the data does not change with the model's size."""
    stated: Options = {
        "mode": recipe.model.mode,
        "params": recipe.params.model_dump(),
        "batch_size": recipe.batch_size,
        "device": recipe.device,
        "dtype": recipe.dtype,
        "limit": recipe.data.limit,
        "seed": recipe.seed,
    }
    options = stated | options
    settings = Settings().updated(options)
    data, build = recipe.data, partial(_model, recipe.model, settings, trust_pickle)
    with randomness.preserved():
        randomness.reseed(settings.seed, 0)
        model = build(recipe.model.checkpoint)
        loss = recipe.loss or _default_loss(data, model)
        notes = list(model.notes)
        randomness.reseed(settings.seed, 1)
        if data.factory:
            factory = data.factory.resolve()
            check_arguments(factory, data.args, "data.args")
            samples = factory(**data.args)
        else:
            samples = read_samples(Request(data, model, loss, trust_pickle, notes))
        kind = {"factory": loss.factory.resolve()} if loss.factory else {"name": loss.name}
        collate = data.collate.resolve() if data.collate else None
        problem = Problem(
            model.module,
            samples,
            {**kind, "args": loss.args},
            collate=collate,
            tract=recipe.tract.model_dump(by_alias=True) if recipe.tract else None,
            implicit=recipe.implicit.model_dump() if recipe.implicit else None,
            trust_pickle=trust_pickle,
            **options,
        )
    problem.notes[:0] = notes
    problem.recipe, problem.weight_notes = recipe, model.notes
    problem.rebuild = build if recipe.model.hf else None
    return problem


def _model(
    model: ModelSection, settings: Settings, trust_pickle: bool, checkpoint: Path | None
) -> LoadedModel:
    if model.factory:
        return from_factory(model.factory.resolve(), model.args, checkpoint, trust_pickle)
    if model.timm is not None:
        return from_timm(model.timm, model.args, checkpoint, trust_pickle)
    assert model.hf is not None
    dtype = None if settings.dtype is None else str(settings.dtype).removeprefix("torch.")
    return from_hub(
        model.hf, model.task, model.adapter, model.args, checkpoint, dtype, trust_pickle
    )


def _default_loss(data: DataSection, model: LoadedModel) -> LossSection:
    unlabelled_text = data.text is not None or (data.text_column and not data.target)
    causal = model.hub_task == "causal_lm" or (model.hub_task is None and unlabelled_text)
    return LossSection(name="causal_lm" if causal else "cross_entropy")
