import json
import pickle
from functools import partial

import numpy as np
import peft
import pytest
import timm
import torch

import gradcli
from gradcli import InputError
from gradcli.loading.models import from_timm
from gradcli.loading.tensor_files import read_tensors
from tests.loading.test_models import hub, saved
from tests.loading.test_tensor_files import Touch, X
from tests.loading.tiny import tiny

REFUSED = r"it holds .*test_tensor_files\.touch.*--trust-pickle"
legacy = partial(torch.save, _use_new_zipfile_serialization=False)
SAVERS = {
    "zip.pt": torch.save,
    "zip4.pt": partial(torch.save, pickle_protocol=4),
    "legacy.pt": legacy,
    "legacy4.pt": partial(legacy, pickle_protocol=4),
    "text.pkl": lambda value, path: path.write_bytes(pickle.dumps(value, 0)),
    "plain.pkl": lambda value, path: path.write_bytes(pickle.dumps(value)),
    "objects.npz": lambda value, path: np.savez_compressed(path, x=np.array([value])),
    "objects.npy": lambda value, path: np.save(path, np.array([value])),
}


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("name", SAVERS)
def test_the_blocked_code_is_named_and_not_run(tmp_path, name):
    SAVERS[name]({"x": X, "program": Touch(tmp_path / "ran")}, tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: {REFUSED}"):
        read_tensors(tmp_path / name, False)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [torch.save, legacy])
def test_a_file_cut_anywhere_is_called_damaged(tmp_path, save):
    save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "a.pt")
    raw = (tmp_path / "a.pt").read_bytes()
    for size in range(0, len(raw), 7):
        (tmp_path / "a.pt").write_bytes(raw[:size])
        with pytest.raises(InputError, match=r"a\.pt: this is damaged"):
            read_tensors(tmp_path / "a.pt", False)


def test_a_lone_array_is_explained(tmp_path):
    np.save(tmp_path / "a.npy", X.numpy())
    with pytest.raises(InputError, match="savez"):
        read_tensors(tmp_path / "a.npy", False)


def hub_folder(folder, program):
    model = tiny("gpt2", "ForCausalLM")
    model.config.save_pretrained(folder)
    torch.save(model.state_dict() | {"program": program}, folder / "pytorch_model.bin")
    return partial(hub, folder, "causal_lm", args={"weights_only": False})


def adapter_folder(folder, program):
    base = saved(tiny("gpt2", "ForCausalLM"), folder / "base")
    config = peft.LoraConfig(r=1, fan_in_fan_out=True)
    peft.get_peft_model(tiny("gpt2", "ForCausalLM"), config).save_pretrained(
        folder, safe_serialization=False
    )
    weights = folder / "adapter_model.bin"
    torch.save(torch.load(weights) | {"program": program}, weights)
    return partial(hub, base, adapter=folder)


def timm_file(folder, program):
    state = timm.create_model("test_vit").state_dict()
    torch.save({"state_dict": state, "program": program}, folder / "a.pth")
    args = {"pretrained": False, "checkpoint_path": str(folder / "a.pth")}
    return lambda trust=False: from_timm("test_vit", args, None, trust)


class TouchingTensor(Touch):
    """Unpickles as a tensor, so that a library that is trusted goes on loading."""

    def __reduce__(self):
        return first, (X, Touch(self.path))


def first(*values):
    return values[0]


@pytest.mark.parametrize("prepare", [hub_folder, adapter_folder, timm_file])
def test_only_the_flag_lets_a_library_run_a_pickle(tmp_path, prepare):
    before = torch.load
    load = prepare(tmp_path, TouchingTensor(tmp_path / "ran"))
    with pytest.raises(InputError, match=rf"\.(bin|pth): {REFUSED}"):
        load()
    assert not (tmp_path / "ran").exists()
    load(trust=True)
    assert (tmp_path / "ran").exists() and torch.load is before


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_damaged_weights_in_a_folder_are_named(tmp_path, name):
    if name.endswith(".bin"):
        hub_folder(tmp_path, X)
    else:
        saved(tiny("gpt2", "ForCausalLM"), tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-50])
    with pytest.raises(InputError, match=f"{tmp_path}.* damaged"):
        hub(tmp_path, "causal_lm")


@pytest.mark.parametrize("key", ["trust_pickle", "model.trust_pickle", "data.weights_only"])
def test_no_recipe_key_trusts_a_pickle(tmp_path, key):
    torch.save({"x": Touch(tmp_path / "ran")}, tmp_path / "a.pt")
    (tmp_path / "recipe.yaml").write_text("model: {factory: torch.nn:PReLU}\ndata: {tensors: a.pt}")
    with pytest.raises(InputError, match="unknown key"):
        gradcli.load(tmp_path / "recipe.yaml", f"{key}=true")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("args", [{}, *({"trust_remote_code": no} for no in (False, "no", None))])
@pytest.mark.parametrize("task", [None, "causal_lm"])
def test_a_models_own_code_needs_a_plain_true(tmp_path, args, task):
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": code}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="trust_remote_code"):
        hub(tmp_path, task, args=args, trust=True)
    assert not (tmp_path / "ran").exists()
