from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import gradcli
from gradcli import InputError
from gradcli.recipe import read_recipe
from gradcli.starting.draft import Draft
from tests.cli.conftest import cli  # noqa: F401
from tests.loading.test_tensor_files import Touch
from tests.loading.tiny import tiny
from tests.recipe.test_limits import quick

MODELS = """\
import torch
from torch import nn

class Net(nn.Sequential):
    def __init__(self, n_features, hidden, num_classes, depth=1):
        middle = [nn.Linear(hidden, hidden) for _ in range(depth)]
        super().__init__(nn.Linear(n_features, hidden), *middle, nn.Linear(hidden, num_classes))

def preset(input_dim=784, out_dim=10):
    return nn.Linear(input_dim, out_dim)

def single():
    return nn.Linear(4, 1)

def logs():
    return nn.Sequential(nn.Linear(4, 3), nn.LogSoftmax(1))

def conv():
    return nn.Sequential(nn.Conv2d(1, 3, 2), nn.Flatten())

def bytewise(vocab_size):
    return nn.Sequential(nn.Embedding(vocab_size, 4), nn.Linear(4, vocab_size))

class Pooled(nn.EmbeddingBag):
    def __init__(self, vocab, num_labels):
        super().__init__(vocab, num_labels)

def obscure(config):
    return nn.Linear(config["width"], 3)

def items():
    return [(torch.randn(4), i % 3) for i in range(9)]
"""
X = np.random.default_rng(0).normal(size=(24, 4))
CLASSES = np.arange(24) % 3


@pytest.fixture(autouse=True)
def _models(_empty_folder):
    Path("model.py").write_text(MODELS)


def table(**columns):
    return pd.DataFrame(X, columns=["p0", "p1", "p2", "p3"]).assign(**columns)


def runs(model, data="a.csv", **options):
    """The recipe that `init` writes, which must give a gradient."""
    started = gradcli.init(model=model, data=data, **options)
    assert not any("not run" in note for note in started.notes), started.notes
    assert gradcli.grads(gradcli.load(started.files[0]), limit=4).table.grad_norm.sum() > 0
    return read_recipe(started.files[0])


def images(folder, names, mode="L", size=(2, 2)):
    for shade, name in enumerate(names):
        Path(folder, name).mkdir(parents=True)
        Image.new(mode, size, 50 + shade).save(Path(folder, name, "a.png"))


TENSORS = {"features": torch.tensor(X), "labels": torch.tensor(CLASSES)}
WRITERS = {
    "a.csv": lambda path: table(label=CLASSES).to_csv(path),
    "european.csv": lambda path: table(Class=CLASSES).to_csv(path, sep=";", decimal=","),
    "a.tsv": lambda path: table(kind=CLASSES).iloc[:, ::-1].to_csv(path, sep="\t", index=False),
    "titled.csv": lambda path: Path(path).write_text(f"Runs,,,,,\n{table(y=CLASSES).to_csv()}"),
    "lists.jsonl": lambda path: pd.DataFrame({"v": list(X), "y": CLASSES}).to_json(
        path, orient="records", lines=True
    ),
    "a.parquet": lambda path: pd.DataFrame({"v": list(X), "y": CLASSES}).to_parquet(path),
    "a.jsonl": lambda path: table(y=CLASSES).to_json(path, orient="records", lines=True),
    "a.npz": lambda path: np.savez(path, X_test=X[:5], y_test=CLASSES[:5], X=X, y=CLASSES),
    "a.pt": lambda path: torch.save(tuple(TENSORS.values()), path),
    "a.safetensors": lambda path: safetensors.torch.save_file(TENSORS, path),
    "model.py:items": lambda path: None,
}


@pytest.mark.parametrize("data", WRITERS)
def test_each_kind_of_data(data):
    WRITERS[data](data)
    recipe = runs("model.py:Net", data)
    assert recipe.model.args == {"n_features": 4, "hidden": 64, "num_classes": 3}
    assert recipe.loss.name == "cross_entropy"


@pytest.mark.parametrize(
    ("model", "target", "loss", "classes"),
    [
        ("Net", X.sum(1), "mse", None),
        ("Net", np.arange(24) * 1000 + 7, "mse", None),
        ("Net", CLASSES + 1, "cross_entropy", ["1", "2", "3"]),
        ("Net", np.array(["no", "007", "a: b"])[CLASSES], "cross_entropy", ["007", "a: b", "no"]),
        ("preset", CLASSES, "cross_entropy", None),
        ("single", CLASSES, "mse", None),
        ("single", CLASSES % 2, "bce", None),
        ("single", CLASSES % 2 * 2 - 1, "bce", ["-1", "1"]),
        ("logs", CLASSES, "nll", None),
    ],
)
def test_the_loss_suits_the_target_and_the_model(model, target, loss, classes):
    table(answer=target).to_csv("a.csv", index=False)
    recipe = runs(f"model.py:{model}")
    assert (recipe.data.target, recipe.loss.name, recipe.data.classes) == (
        ["answer"],
        loss,
        classes,
    )


def test_ids_and_words_are_not_features():
    table(PatientId=range(24), town="Leeds", y=CLASSES).to_csv("a.csv", index=False)
    recipe = runs("model.py:conv")
    assert (recipe.data.id, recipe.data.features) == ("PatientId", ["p0", "p1", "p2", "p3"])
    assert recipe.data.shape == [1, 2, 2]


def test_arguments_are_fitted_to_the_checkpoint():
    table(y=CLASSES).to_csv("a.csv")
    exec(MODELS, code := {})
    torch.save({"model": code["Net"](4, 7, 5, depth=3).state_dict(), "epoch": 2}, "best.pt")
    args = runs("model.py:Net", checkpoint="best.pt").model.args
    assert args == {"n_features": 4, "hidden": 7, "num_classes": 5, "depth": 3}


def test_text_and_images():
    Path("a.txt").write_text("one line\nand another\n")
    assert runs("model.py:bytewise", "a.txt", out="1.yaml").loss.name == "causal_lm"
    Path("a.csv").write_text("mood,words\nglad,it is fine\nsad,it is all over\n")
    recipe = runs("model.py:Pooled", out="2.yaml")
    assert (recipe.data.text_column, recipe.data.target) == ("words", ["mood"])
    images("photos/train", ["1", "2", "10"], size=(5, 4))
    images("photos/val", ["1"])
    assert gradcli.init(model="model.py:conv", data="photos", out="3.yaml")
    assert read_recipe("3.yaml").data.images.name == "train"
    images("small", ["1", "2", "10"])
    assert runs("model.py:conv", "small").data.classes == ["1", "10", "2"]


def test_a_corpus_with_bare_quotes_in_another_encoding():
    Path("a.tsv").write_text('text\ty\n"Café" is good\t1\nit is not\t0\n', "cp1252")
    with pytest.raises(InputError, match="--encoding"):
        gradcli.init(model="model.py:Pooled", data="a.tsv")
    assert runs("model.py:Pooled", "a.tsv", encoding="cp1252").data.quotes is False


def test_timm_and_hugging_face():
    images("photos", ["cat", "dog", "eel"], "RGB")
    tiny("vit", "ForImageClassification").save_pretrained("vit")
    tiny("bert", "ForMaskedLM").save_pretrained("bert")
    tiny("gpt2", "ForCausalLM").save_pretrained("gpt")
    images("imagenet", ["n01443537", "n02102040"], "RGB")
    Path("a.csv").write_text("text,label\nit is fine,b\nit is not,a\n")

    def drafted(model, data):
        Path("recipe.yaml").unlink(missing_ok=True)
        return read_recipe(gradcli.init(model=model, data=data).files[0])

    assert drafted("test_vit", "photos").model.args == {"num_classes": 3}
    assert drafted("timm/test_vit", "imagenet").data.classes == {"n01443537": 1, "n02102040": 217}
    assert drafted("vit", "photos").model.args == {"num_labels": 3, "ignore_mismatched_sizes": True}
    assert drafted("bert", "a.csv").model.task == "text_classification"
    recipe = drafted("gpt", "a.csv")
    assert (recipe.data.text_column, recipe.data.target) == ("text", None)
    assert recipe.loss.name == "causal_lm"


def test_paths_follow_the_recipe_however_odd():
    folder = Path("it's: a #folder [1]")
    folder.mkdir()
    Path("model.py").rename(folder / "my model.py")
    table(**{"true": CLASSES}).to_csv("~null.csv")
    Path("elsewhere").mkdir()
    model = f"{folder}/my model.py:Net"
    for out in ("recipe.yaml", "elsewhere/r.yaml"):
        assert runs(model, "./~null.csv", target="TRUE", loss="nll", out=out).data.target == [
            "true"
        ]


@settings(quick, max_examples=80)
@given(st.text() | st.sampled_from(["null", "~", "1e3", "no", "<<", "a:b", "a:", "\x85", "- a"]))
def test_any_name_survives_yaml(name):
    draft = Draft(Path())
    draft.state("model.timm", "a")
    draft.guess("model.args.x", [name, {name or "k": 1}] if name != "<<" else name, name)
    draft.guess("data.csv", "model.py", name)
    draft.guess("data.target", name, "")
    draft.guess("data.features", [name] * 30, "")
    Path("recipe.yaml").write_text(draft.text(), "utf-8")
    recipe = read_recipe("recipe.yaml")
    assert (recipe.data.target, recipe.data.features) == ([name], [name] * 30)
    assert recipe.model.args["x"] == draft.values["model.args.x"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "b.csv"}, "no file or folder b.csv. Did you mean 'a.csv'"),
        ({"data": "model.py"}, "unknown kind of file"),
        ({"data": None}, "--model model.py:Net --data a.csv"),
        ({"model": "model.py"}, "It holds Net, Pooled"),
        ({"model": "model.py:net"}, "Did you mean 'Net'"),
        ({"model": "absent.py:Net"}, "no file absent.py"),
        ({"model": "program.pt"}, "--checkpoint"),
        ({"target": "lable"}, "Did you mean 'label'"),
        ({"loss": "crossentropy"}, "Did you mean 'cross_entropy'"),
        ({"checkpoint": "program.pt"}, "--trust-pickle"),
        ({"example": "digits_mlp"}, "Leave out --model, --data"),
        ({"encoding": "ansi-9"}, "no encoding is named"),
        ({"out": "a.csv"}, "already there"),
    ],
)
def test_a_bad_option_writes_nothing(options, message):
    table(label=CLASSES).to_csv("a.csv")
    torch.save(Touch("ran"), "program.pt")
    with pytest.raises(InputError, match=message):
        gradcli.init(**{"model": "model.py:Net", "data": "a.csv"} | options)
    assert not Path("recipe.yaml").exists() and not Path("ran").exists()


def test_the_command_states_its_guesses_and_what_is_left_to_do(cli):  # noqa: F811
    table(label=CLASSES).to_csv("a.csv")
    before = torch.get_rng_state()
    outcome = cli("init", "--model", "model.py:obscure", "--data", "a.csv")
    assert outcome.code == 0 and torch.get_rng_state().equal(before)
    for said in ("data.target: label", "config: null", "does not run yet", "gradcli check"):
        assert said in outcome.out
