from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import gradcli
from gradcli.loading.previews import previews
from tests.sources.conftest import load  # noqa: F401

ROOT = Path(__file__).parents[2]


def preview(data, position=0):
    problem = data if isinstance(data, gradcli.Problem) else gradcli.Problem(nn.PReLU(), data)
    typical = range(min(48, len(problem.samples)))
    return previews(problem.samples, [position], typical, 0)[position]


def labelled(inputs):
    return torch.as_tensor(inputs), torch.zeros(len(inputs))


def photographs():
    """(samples, 12, 12, 3): smooth, and each with a black and a white pixel."""
    coarse = np.random.default_rng(0).integers(0, 256, (20, 3, 3, 3), np.uint8)
    images = np.stack([np.asarray(Image.fromarray(image).resize((12, 12))) for image in coarse])
    images[:, 0, 0], images[:, 0, 1] = 0, 255
    return images


@pytest.mark.parametrize("recipe", ["digits_mlp", "digits_cnn"])
def test_digits_are_pictures_whether_flat_or_shaped(recipe):
    problem = gradcli.load(ROOT / "recipes" / f"{recipe}.yaml")
    pixels = problem.samples.collate([5]).args[0].reshape(8, 8).numpy()
    assert preview(problem, 5).tolist() == (255 * pixels).round().tolist()


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("order", [(0, 3, 1, 2), (0, 1, 2, 3)])
def test_normalisation_is_undone_in_any_layout_despite_an_outlier(order, flat):
    images = photographs()
    inputs = ((images / 255 - [0.5, 0.4, 0.1]) / [0.2, 0.3, 0.9]).transpose(order)
    inputs[7] *= 1e6
    shown = preview(labelled(inputs.reshape(20, -1) if flat else inputs), 3)
    assert shown.tolist() == images[3].tolist()


@pytest.mark.parametrize("shared", [0, 3])
def test_64_columns_that_are_no_picture_give_their_oddest_values(shared):
    random = np.random.default_rng(0)
    rows = random.normal(size=(60, 64)) + shared * random.normal(size=(60, 1))
    rows[0, 40], rows[0, 9] = 50, np.nan
    values = preview(labelled(rows))
    assert len(values) == 6 and values["[40]"] == 50 and np.isnan(values["[9]"])


def test_a_tables_row_has_its_column_names(load):  # noqa: F811
    problem = load("csv", "age,height,y\n31,1.5,0\n40,1.75,1\n", target="y")
    assert preview(problem, 1) == {"age": 40, "height": 1.75}


def test_text_is_shown_as_written(load):  # noqa: F811
    text = "first\n\n<b>naïve</b>\n"
    assert preview(load("text", text, tokenizer="bytes"), 1) == "<b>naïve</b>"
    assert (
        preview(load("text", text, tokenizer="bytes", sample="block", max_length=5), 1) == "\n\n<b>"
    )
    table = load("csv", "t,y\ngood,1\nbad,0\n", text_column="t", target="y", tokenizer="bytes")
    assert preview(table, 1) == "bad"


def test_a_datasets_strings_and_token_ids():
    assert preview([("some words", 0), ("more", 1)], 1) == "more"
    item = {"attention_mask": [1, 1, 1], "input_ids": [7, 8, 9], "labels": 0}
    assert preview([item]) == "7 8 9"


def test_an_image_file_is_shown_before_its_preprocessing(load, tmp_path):  # noqa: F811
    image = photographs()[0]
    (tmp_path / "data.images" / "cat").mkdir(parents=True)
    Image.fromarray(image).save(tmp_path / "data.images" / "cat" / "a.png")
    assert preview(load("images", None, size=4, mean=0.5, std=0.1)).tolist() == image.tolist()


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((), torch.float32, 1),
        ((20, 3), torch.bfloat16, 6),
        ((5,), torch.bool, 5),
        ((2, 9, 8), torch.complex64, (9, 8)),
        ((2, 3, 7, 8), torch.uint8, (7, 8)),
        ((3, 700, 600), torch.float32, (700, 600, 3)),
    ],
)
def test_inputs_of_any_shape_and_type(shape, dtype, expected):
    shown = preview(labelled(torch.ones(2, *shape, dtype=dtype)))
    assert (len(shown) if isinstance(shown, dict) else shown.shape) == expected
