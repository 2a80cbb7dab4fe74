"""The `data` section for a file, a folder or a factory."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch

from gradcli.errors import InputError, listing, suggestion
from gradcli.loading.datasets import TensorSamples, as_samples
from gradcli.loading.extras import require
from gradcli.loading.items import leaves
from gradcli.loading.problem import Settings
from gradcli.loading.sources.tensors import named_tensors
from gradcli.recipe.decoding import read_text, user_path
from gradcli.recipe.references import Reference
from gradcli.starting.arguments import required
from gradcli.starting.columns import TARGET_NAMES
from gradcli.starting.draft import Draft
from gradcli.starting.facts import TRIAL_SIZE, Facts, Form, Target

SOURCES = {
    "csv": (".csv", ".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "tensors": (".npz", ".pt", ".pth", ".safetensors", ".npy"),
    "text": (".txt", ".text", ".md", ""),
}
_SPLITS = {"train", "val", "valid", "validation", "test"}
_ITEMS_SEEN = 256


def source_of(given: str) -> str:
    """The recipe's key for a file or a folder."""
    path = user_path(given)
    if os.path.isdir(path):
        return "images"
    source = next((key for key, ends in SOURCES.items() if path.suffix.lower() in ends), None)
    if not os.path.exists(path):
        near = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        remedy = suggestion(path.name, sorted(near)) if near else "Check the path."
        raise InputError(f"--data: there is no file or folder {given}. {remedy}")
    if source is None:
        suffixes = " ".join(suffix for ends in SOURCES.values() for suffix in ends).strip()
        raise InputError(
            f"--data {given}: unknown kind of file. Give one of {suffixes}, a folder of images, "
            "or FILE.py:FUNCTION."
        )
    return source


def describe_text(draft: Draft, path: Path) -> Facts:
    encoding = draft.values.get("data.encoding", "utf-8")
    lines = read_text(path, encoding, "Set --encoding to the file's.").split("\n")
    draft.offer("data.sample", "block", "runs of max_length tokens, in place of a sample per line")
    return Facts.of_text(sum(bool(line.strip()) for line in lines), None)


def describe_tensors(draft: Draft, path: Path, target: str | None, trust_pickle: bool) -> Facts:
    held = named_tensors(path, trust_pickle)
    rows = {k: v for k, v in held.items() if isinstance(v, torch.Tensor) and v.ndim and len(v)}
    if target is not None and target not in rows:
        raise InputError(f"--target: {path} has no {target!r}. {suggestion(target, rows)}")
    if len(rows) < 2:
        raise InputError(f"{path}: this needs a tensor of inputs and one of targets. Save both.")
    if target is None:
        named = [name for name in rows if {*name.lower().split("_")} & {*TARGET_NAMES}]
        smallest = min(rows, key=lambda name: rows[name][0].numel())
        target = max(named, key=lambda name: len(rows[name]), default=smallest)
        draft.guess("data.target", target, f"among {listing(list(rows))}; or pass --target")
    else:
        draft.state("data.target", target)
    fitting = [name for name in rows if name != target and len(rows[name]) == len(rows[target])]
    if not fitting:
        raise InputError(f"{path}: nothing has as many rows as {target!r}. Pass another --target.")
    split = {*target.lower().split("_")} & _SPLITS
    names = [name for name in fitting if split <= {*name.lower().split("_")}] or fitting
    largest = max(names, key=lambda name: rows[name][0].numel())

    def form(key: object, inputs: object) -> Form:
        first = range(min(TRIAL_SIZE, len(rows[largest])))
        return Form({"inputs": key}, TensorSamples(inputs, rows[target]).collate(first))

    forms = [form(largest, rows[largest])]
    if len(names) > 1:
        by_name = form({name: name for name in names}, {name: rows[name] for name in names})
        forms[:0] = [by_name, form(names, tuple(rows[name] for name in names))]
    return Facts(len(rows[target]), Target.of_tensor(rows[target]), forms)


def describe_images(draft: Draft, root: Path) -> Facts:
    classes = _subfolders(root)
    if "train" in classes and {*classes} <= _SPLITS:
        root /= "train"
        classes = _subfolders(root)
        draft.guess("data.images", draft.path(root), "the training split")
    pillow = require("PIL.Image", "vision")
    known = pillow.registered_extensions()
    files = [
        [file for file in sorted((root / name).rglob("[!.]*")) if file.suffix.lower() in known]
        for name in classes
    ]
    kinds = set()
    for file in (file for folder in files[:16] for file in folder[:4]):
        try:
            with pillow.open(file) as image:
                kinds.add((image.height, image.width, pillow.getmodebase(image.mode) == "L"))
        except OSError:
            raise InputError(f"{file}: cannot be decoded. Replace or remove it.") from None
    if not kinds:
        raise InputError(f"--data {root}: no images in subfolders. Give each class a subfolder.")
    own = [[*next(iter(kinds))[:2]]] if len({kind[:2] for kind in kinds}) == 1 else []
    channels = (1, 3) if all(kind[2] for kind in kinds) else (3, 1)
    forms = [
        Form.of_shape([count, *sides], size=size, mean=[0] * count, std=[1] * count)
        for size in (*own, 224, 128, 64, 32, 28)
        for sides in [size if isinstance(size, list) else [size, size]]
        for count in channels
    ]
    labels = [name for name, folder in zip(classes, files) if folder]
    return Facts(sum(map(len, files)), Target(labels, categorical=True), forms)


def describe_factory(draft: Draft, reference: Reference) -> Facts:
    """Call the factory and look at some of its items, unless it needs arguments."""
    factory = reference.resolve()
    if needed := required(factory):
        for name in needed:
            draft.guess(f"data.args.{name}", None, f"{reference.name} needs this: fill it in")
        return Facts(0, Target(None, categorical=True))
    samples = as_samples(factory(), None, Settings(limit=_ITEMS_SEEN), [])
    spread = range(0, len(samples), max(1, len(samples) // _ITEMS_SEEN))
    batches = [samples.collate([item]) for item in samples.read(spread, 0)]
    forms = [Form({}, batches[0])]
    targets = [leaves(batch.target)[0] for batch in batches]
    if isinstance(batches[0].target, Mapping) or not isinstance(targets[0], torch.Tensor):
        return Facts(len(samples), None, forms)
    alike = len({target.shape for target in targets}) == 1
    joined = torch.cat(targets) if alike else torch.cat([t.flatten() for t in targets])[None]
    return Facts(len(samples), Target.of_tensor(joined), forms)


def _subfolders(root: Path) -> list[str]:
    names = (entry.name for entry in root.iterdir() if entry.is_dir())
    return sorted(name for name in names if not name.startswith((".", "__MACOSX")))
