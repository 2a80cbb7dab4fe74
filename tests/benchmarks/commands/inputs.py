"""Recipes with large data, and the factories that they name."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from tests.benchmarks import pretrained
from tests.benchmarks.workloads import CLASSIFIERS, Shapes

_FEATURES = 16


def network(workload):
    return CLASSIFIERS[workload](Shapes())[0]


class Generated(torch.utils.data.Dataset):
    """Samples that are made as they are read, so that the data itself takes no room."""

    def __init__(self, workload, count):
        self._draw, self._count = CLASSIFIERS[workload](Shapes())[1], count

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        return self._draw(1)[0], index % 10


def generated(folder, workload, count):
    recipe = {
        "model": {"factory": f"{__name__}:network", "args": {"workload": workload}},
        "data": {
            "factory": f"{__name__}:Generated",
            "args": {"workload": workload, "count": count},
        },
    }
    return pretrained.recipe_file(recipe, folder)


def table(folder, count):
    """A CSV of 16 features, under a perceptron of about 2,000 weights."""
    generator = np.random.default_rng(0)
    columns = {f"x{n}": generator.normal(size=count).round(4) for n in range(_FEATURES)}
    columns["label"] = generator.integers(10, size=count)
    pyarrow.csv.write_csv(pa.table(columns), folder / "rows.csv")
    model = {"factory": "tests.benchmarks.networks:mlp", "args": {"widths": [_FEATURES, 32, 32]}}
    recipe = {"model": model, "data": {"csv": "rows.csv", "target": "label"}}
    return pretrained.recipe_file(recipe, folder)


def images(folder, count):
    """JPEG files of 64 x 48, cut to 32 x 32 for a small convolutional network."""
    shapes = {"channels": [8, 16], "dense": [32], "side": 32}
    model = {"factory": "tests.benchmarks.networks:cnn", "args": shapes}
    recipe = pretrained.image_classifier(model, (64, 48))(folder, count)
    recipe["data"]["size"] = 32
    return pretrained.recipe_file(recipe, folder)


def gpt2(folder, count):
    recipe = pretrained.language_model(folder, count, "openai-community/gpt2")
    return pretrained.recipe_file(recipe, folder)
