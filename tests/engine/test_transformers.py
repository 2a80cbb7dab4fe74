"""Small configurations of real architectures, with padded samples of unequal length."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

import gradcli
from tests import oracle
from tests.analyses.given import drawn

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
TEXT = {**SIZES, "vocab_size": 50, "max_position_embeddings": 16}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=16)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=1)),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**TEXT, num_key_value_heads=1, num_local_experts=4)
    ),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT, num_labels=3)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=50,
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_layers=2,
            num_heads=2,
            decoder_start_token_id=0,
        )
    ),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**SIZES, image_size=16, patch_size=4, num_labels=3)
    ),
    "swin": lambda: hf.SwinForImageClassification(
        hf.SwinConfig(
            image_size=16,
            patch_size=2,
            embed_dim=8,
            depths=[2, 2],
            num_heads=[2, 2],
            window_size=2,
            num_labels=3,
        )
    ),
    "convnext": lambda: hf.ConvNextForImageClassification(
        hf.ConvNextConfig(
            num_stages=2,
            hidden_sizes=[8, 16],
            depths=[1, 1],
            patch_size=2,
            num_labels=3,
            layer_scale_init_value=0.5,
        )
    ),
}
CAUSAL, IMAGES = ("gpt2", "llama", "mixtral"), ("vit", "swin", "convnext")
# These round to float32 inside a float64 model, so that the loop itself varies with the padding.
PARTLY_FLOAT32 = ("llama", "mixtral", "t5")


def sample(name):
    if name in IMAGES:
        return {"pixel_values": torch.randn(3, 16, 16).double(), "labels": torch.randint(3, ())}
    ids = torch.randint(1, 50, (int(torch.randint(2, 10, ())),))
    labels = {"bert": torch.randint(3, ()), "t5": torch.randint(1, 50, (len(ids) // 2,))}
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "labels": labels.get(name, ids),
    }


def padder(side):
    def collate(items):
        return {
            key: pad_sequence([item[key] for item in items], True, -100 * (key == "labels"), side)
            if items[0][key].ndim == 1
            else torch.stack([item[key] for item in items])
            for key in items[0]
        }

    return collate


def alone(name, model, item):
    inputs = {key: value[None] for key, value in item.items() if key != "labels"}
    labels = item["labels"]
    if name == "t5":
        inputs["decoder_input_ids"] = F.pad(labels, (1, -1))[None]
    logits = model(**inputs).logits[0]
    return (
        F.cross_entropy(logits[:-1], labels[1:])
        if name in CAUSAL
        else F.cross_entropy(logits, labels)
    )


def built(name):
    model = MODELS[name]().double().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def expected_for(name, model, data):
    if name == "mixtral":  # torch's grouped product has no float64
        model.set_experts_implementation("eager")
    expected = oracle.stacked(
        oracle.flat_gradient(model, alone(name, model, item)) for item in data
    )
    if name == "mixtral":
        model.set_experts_implementation("grouped_mm")
    return expected


@pytest.mark.parametrize(
    ("name", "side"), [*((name, "right") for name in MODELS), ("gpt2", "left"), ("llama", "left")]
)
def test_exact_and_on_rules(name, side, tmp_path):
    model, data = built(name), [sample(name) for _ in range(9)]
    loss = "causal_lm" if name in CAUSAL else "cross_entropy"
    problem = gradcli.Problem(model, data, loss, collate=padder(side), batch_size=5)
    tolerance = 1e-5 if name in PARTLY_FLOAT32 else 1e-9
    expected = expected_for(name, model, data)
    assert not oracle.assert_exact(problem, expected, tmp_path, tolerance).notes
    assert set(oracle.paths(problem).values()) == {"rule"}
    assert not oracle.assert_exact(problem, expected, tmp_path, 1e-4, dtype="float32").notes
    draws = drawn(oracle.joined(expected), 2)
    gradcli.variance(problem, draw_size=2, batch_size=8, save=tmp_path / "m.npy")
    oracle.assert_close(np.load(tmp_path / "m.npy")[1], draws.var(0, ddof=1), tolerance)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_in_training_mode(reentrant, tmp_path):
    model, data = built("llama"), [sample("llama") for _ in range(6)]
    expected = expected_for("llama", model, data)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    problem = gradcli.Problem(model, data, "causal_lm", collate=padder("right"), mode="train")
    assert not oracle.assert_exact(problem, expected, tmp_path, 1e-5).notes


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
@pytest.mark.parametrize("name", ["gpt2", "bert", "vit"])
def test_half_precision(name, dtype, tolerance):
    model, data = built(name), [sample(name) for _ in range(9)]
    loss = "causal_lm" if name in CAUSAL else "cross_entropy"
    expected = torch.tensor(oracle.joined(expected_for(name, model, data))).norm(dim=1)
    problem = gradcli.Problem(model.to(getattr(torch, dtype)), data, loss, collate=padder("right"))
    result = gradcli.sample_grads(problem)
    oracle.assert_close(result.table["grad_norm"], expected, tolerance)
    assert not result.notes
