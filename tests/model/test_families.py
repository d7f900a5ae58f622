"""Each family is trained, saved and sampled, and compared with plain Transformers and PEFT."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import strop
from model.checks import (
    SAMPLES,
    all_plain_logprobs,
    assert_close_gradients,
    assert_follows,
    assert_samples_as,
    fit,
    gradients,
    load,
    logprobs,
    saved_plain,
)
from support import (
    FAMILIES,
    MIXED,
    ROTARY,
    SIZES,
    byte_tokenizer,
    plain_twin,
    take_gradients,
    write_tiny_model,
)

EXPERTS = ROTARY | {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DEEPSEEK = EXPERTS | {
    "num_hidden_layers": 3,  # enough targets that PEFT shortens their names
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
JAMBA = {
    "num_experts": 4,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "mamba_d_state": 4,
}
SCALED = {"rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# name: (model type, path, settings). `support.FAMILIES` has more, which test_parity.py covers.
CASES = {
    "llama3-rope": ("llama", "fused", ROTARY | {"rope_parameters": LLAMA3}),
    "yarn": ("qwen2", "fused", ROTARY | {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "mixtral": ("mixtral", "attention", EXPERTS | {"num_local_experts": 4}),
    "qwen2_moe": (
        "qwen2_moe",
        "attention",
        EXPERTS
        | MIXED
        | {"use_sliding_window": True, "num_experts": 4, "shared_expert_intermediate_size": 48},
    ),
    "qwen3_moe": ("qwen3_moe", "attention", EXPERTS | {"num_experts": 4}),
    "qwen3_5": ("qwen3_5_text", "padded", ROTARY | LINEAR_ATTENTION),
    "gemma3": ("gemma3_text", "attention", ROTARY | MIXED | {"head_dim": 16}),
    "phi3": ("phi3", "attention", ROTARY),
    "glm4": ("glm4", "attention", ROTARY | {"head_dim": 16}),
    "deepseek_v2": ("deepseek_v2", "attention", DEEPSEEK),
    "deepseek_v3": ("deepseek_v3", "attention", DEEPSEEK),
    "opt": ("opt", "attention", {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.1}),
    "jamba": ("jamba", "padded", EXPERTS | JAMBA),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write_case(name):
        family, *description = CASES[name]
        monkeypatch.setitem(FAMILIES, family, description)
        return write_tiny_model(tmp_path / "base", family)

    return write_case


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("name", CASES)
def test_trained_saved_and_sampled(write, tmp_path, name, tuner):
    model = fit(load(write(name), tuner_type=tuner), steps=2)
    assert model.decoder.name == CASES[name][1]
    plain = saved_plain(model, tmp_path / "tuned")
    assert_follows(model, plain)
    twin = plain_twin(model)
    (-all_plain_logprobs(twin).mean()).backward()
    expected = take_gradients(dict(twin.named_parameters()))
    assert expected.keys() == model.weights.masters.keys()
    assert_close_gradients(gradients(model, budget=20), expected)
    if tuner == "lora":
        assert_samples_as(model, plain)


@pytest.mark.parametrize("name", ["qwen2_moe", "deepseek_v3", "jamba"])
def test_default_targets_have_the_experts_and_no_router(write, name):
    layers = {key.partition(".lora_")[0] for key in load(write(name)).weights.masters}
    assert sum(layer.endswith((".experts", ".experts.base_layer")) for layer in layers) >= 2
    assert not [layer for layer in layers if layer.endswith(("gate", "router"))]


def test_a_new_adapter_above_one_on_experts(write, tmp_path):
    below = fit(load(write("deepseek_v3"), lora_rank=4), steps=2)
    below.save(tmp_path / "below")
    above = load(tmp_path / "below", create_new_adapter=True, lora_rank=2, lora_dropout=0.1)
    np.testing.assert_allclose(logprobs(above), logprobs(below), rtol=0, atol=1e-4)
    plain = saved_plain(fit(above), tmp_path / "above")
    assert_follows(above, plain)
    assert_follows(strop.load(tmp_path / "above", dtype="float32").model, plain)


@pytest.mark.parametrize(
    ("family", "name", "vision"),
    [
        ("gemma3", "gemma3", {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}),
        ("qwen3_5", "qwen3_5", {"depth": 2, "num_heads": 2, "out_hidden_size": 64}),
    ],
)
@pytest.mark.parametrize("tuner", ["lora", "freeze"])
def test_checkpoints_with_a_vision_tower(tmp_path, family, name, vision, tuner):
    vision = vision | {"hidden_size": 16, "intermediate_size": 16}
    config = AutoConfig.for_model(family, text_config=SIZES | CASES[name][2], vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    model = fit(load(tmp_path / "base", tuner_type=tuner), steps=2)
    assert model.decoder.name == CASES[name][1]
    assert gradients(model).keys() == model.weights.masters.keys()
    plain = saved_plain(model, tmp_path / "tuned")
    assert_follows(model, plain)
    assert_samples_as(model, plain)


def test_longrope_samples_share_a_micro_batch_but_not_their_angles(tiny):
    model = load(tiny("phi3"))
    assert len(list(model.micro_batches(SAMPLES, 1000))) == 1
    assert_follows(model, plain_twin(model))


def test_a_prefix_needs_keys_and_values_of_one_size(write):
    with pytest.raises(strop.StropError, match="of one size"):
        load(write("deepseek_v3"), tuner_type="prefix")


def test_logits_far_from_zero_keep_their_path_and_their_precision(tiny, tmp_path):
    """As GPT-2's are. At -100, bf16 has steps of 0.5."""
    network = AutoModelForCausalLM.from_pretrained(tiny("gpt2"))
    last_norm, embeddings = network.transformer.ln_f, network.lm_head.weight.data
    last_norm.weight.data[0], last_norm.bias.data[0], embeddings[:, 0] = 0, 256, -0.5
    network.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    exact, rounded = (load(tmp_path, dtype=dtype) for dtype in ("float32", "bfloat16"))
    assert rounded.decoder.name == "attention"
    if rounded.head.project.widened(torch.zeros(1).bfloat16()).dtype is torch.float32:
        assert abs(logprobs(rounded) - logprobs(exact)).mean() < 0.05
