"""Recipes for pretrained models, with data beside them, and their error against a float64 loop."""

import csv
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import yaml
from PIL import Image

import gradcli

LINES = Path(__file__).parents[2] / "sample_models" / "data" / "harbour.txt"
DISTILGPT2 = "distilbert/distilgpt2"
SHORT = 4, 15


def sentences(count, lengths=SHORT):
    """Lines with a number of words in the range `lengths`. Four words make about five tokens."""
    words, generator = LINES.read_text(encoding="utf-8").split(), np.random.default_rng(0)
    sizes = generator.integers(*lengths, count, endpoint=True)
    starts = generator.integers(len(words) - sizes)
    return [" ".join(words[start : start + size]) for start, size in zip(starts, sizes)]


def language_model(folder, count, model=DISTILGPT2, lengths=SHORT):
    (folder / "lines.txt").write_text("\n".join(sentences(count, lengths)), encoding="utf-8")
    return {"model": {"hf": model}, "data": {"text": "lines.txt"}}


def adapter(folder, model=DISTILGPT2, rank=8):
    """Save a LoRA adapter with random weights, and give its path."""
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, init_lora_weights=False, fan_in_fan_out=True
    )
    peft.get_peft_model(base, config).save_pretrained(folder / "adapter")
    return str(folder / "adapter")


def with_adapter(folder, count):
    recipe = language_model(folder, count)
    recipe["model"]["adapter"] = adapter(folder)
    return recipe


def text_classifier(folder, count):
    with (folder / "sentences.csv").open("w", newline="", encoding="utf-8") as file:
        rows = zip(sentences(count), ["NEGATIVE", "POSITIVE"] * count)
        csv.writer(file).writerows([("sentence", "label"), *rows])
    return {
        "model": {"hf": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"},
        "data": {"csv": "sentences.csv", "text_column": "sentence", "target": "label"},
    }


def image_classifier(model, size=(320, 240)):
    def recipe(folder, count):
        classes = {"tench": 0, "goldfish": 1, "hen": 8, "ostrich": 9}
        generator = np.random.default_rng(0)
        for number, name in zip(range(count), list(classes) * count):
            blotches = Image.fromarray(generator.integers(0, 256, (12, 16, 3), dtype=np.uint8))
            (folder / "images" / name).mkdir(parents=True, exist_ok=True)
            blotches.resize(size, Image.BICUBIC).save(folder / "images" / name / f"{number}.jpg")
        return {"model": model, "data": {"images": "images", "classes": classes}}

    return recipe


# name: what writes its files and gives its recipe
MODELS = {
    "distilgpt2": language_model,
    "distilgpt2-lora": with_adapter,
    "distilbert-sst2": text_classifier,
    "resnet18": image_classifier({"timm": "resnet18.a1_in1k"}),
    "vit-base": image_classifier({"hf": "google/vit-base-patch16-224"}),
}


def recipe_file(recipe, folder):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def written(name, folder, count):
    """The path of a recipe for the named model, with `count` samples beside it."""
    torch.manual_seed(0)
    return recipe_file(MODELS[name](folder, count), folder)


def _loop(problem):
    """Takes only the model and the collated sample from gradcli, and computes the loss itself."""
    model, norms = problem.model.eval().double(), []
    parameters = [p for p in model.parameters() if p.requires_grad]
    for position in range(len(problem.samples)):
        batch = problem.samples.collate(problem.samples.read([position], 0))

        def cast(value):
            return value.double() if value.is_floating_point() else value

        output = model(*map(cast, batch.args), **{k: cast(v) for k, v in batch.kwargs.items()})
        logits, target = getattr(output, "logits", output)[0], batch.target[0]
        loss = (
            F.cross_entropy(logits[:-1], target[1:])
            if target.ndim
            else F.cross_entropy(logits, target)
        )
        grads = torch.autograd.grad(loss, parameters)
        norms.append(torch.cat([grad.norm(dim=-1).flatten() for grad in grads]).norm())
    return torch.stack(norms).numpy()


def accuracy(problem):
    """The largest relative error of a float32 norm against the float64 loop; the share on rules."""
    norms = gradcli.sample_grads(problem).table["grad_norm"].to_numpy()
    table = gradcli.check(problem, samples=4).table
    error = np.abs(norms / _loop(problem) - 1).max()
    return error, table["numel"][table["path"] == "rule"].sum() / table["numel"].sum()
