"""LoRA's variants, an adapter above another, freeze tuning, and precision."""

import numpy as np
import pytest
import torch

import strop
from model.checks import (
    assert_follows,
    assert_samples_as,
    backward,
    fit,
    gradients,
    load,
    logprobs,
    saved_plain,
)
from strop.data.sample import make_sample
from strop.kernels import Kernels
from support import VOCABULARY


def trained_modules(model, depth):
    return {".".join(name.split(".")[:depth]) for name in model.weights.masters}


@pytest.mark.parametrize(
    ("family", "settings", "path"),
    [
        ("llama", {"lora_target": "q_proj, v_proj", "use_rslora": True}, "fused"),
        ("llama", {"use_dora": True, "lora_dropout": 0.1}, "attention"),
        ("llama", {"additional_target": "embed_tokens"}, "fused"),  # tied to lm_head
        ("qwen3", {"additional_target": ["lm_head", "norm", "o_proj"]}, "attention"),
        ("qwen3", {"lora_target": ["all", "lm_head", "embed_tokens"]}, "fused"),
        ("qwen3", {"tuner_type": "freeze", "freeze_trainable_layers": 1}, "fused"),
        ("gpt2", {"tuner_type": "freeze", "freeze_trainable_layers": -1}, "attention"),
    ],
)
def test_what_was_trained_is_what_is_sampled_saved_and_merged(
    tiny, tmp_path, family, settings, path
):
    model = fit(load(tiny(family), **settings))
    assert model.decoder.name == path
    plain = saved_plain(model, tmp_path / "tuned")
    assert_follows(model, plain)
    assert_samples_as(model, plain)
    merged = load(tmp_path / "tuned", tuner_type="full")
    assert_follows(model, saved_plain(merged, tmp_path / "merged"))


def test_the_options_shape_the_adapter(llama):
    model = load(llama, lora_target="v_proj", use_rslora=True, use_dora=True, lora_rank=4)
    assert model.network.model.layers[0].self_attn.v_proj.scaling == {"default": 8 / 4**0.5}
    parts = {tuple(name.split(".")[4:6]) for name in model.weights.masters}
    assert parts == {("v_proj", part) for part in ("lora_A", "lora_B", "lora_magnitude_vector")}


def test_freeze_trains_the_chosen_parts(tiny):
    settings = {"freeze_trainable_modules": "mlp", "freeze_extra_modules": "norm,lm_head"}
    last = load(tiny("qwen3"), tuner_type="freeze", freeze_trainable_layers=1, **settings)
    assert trained_modules(last, 4) == {"model.layers.1.mlp", "model.norm.weight", "lm_head.weight"}
    first = load(tiny("qwen3"), tuner_type="freeze", freeze_trainable_layers=-1)
    assert trained_modules(first, 3) == {"model.layers.0"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_target": "q_proj,c_attn"}, "lora_target can't be 'c_attn'.*v_proj"),
        ({"lora_target": []}, "names no layer"),
        ({"additional_target": "head"}, "additional_target can't be 'head'"),
        ({"tuner_type": "freeze", "freeze_trainable_modules": "ffn"}, "can't be 'ffn'.*mlp"),
        ({"tuner_type": "freeze", "freeze_extra_modules": "mlp"}, "can't be 'mlp'"),
        ({"tuner_type": "freeze", "freeze_trainable_layers": 0}, "nothing to train"),
    ],
)
def test_names_that_the_model_lacks(llama, settings, message):
    with pytest.raises(strop.StropError, match=message):
        load(llama, **settings)


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("llama", {"lora_rank": 4}, {"lora_rank": 8, "lora_alpha": 4}),
        ("gpt2", {"lora_rank": 4, "use_rslora": True}, {"lora_target": "c_attn"}),
        (
            "qwen3",
            {"lora_target": "q_proj,k_proj", "additional_target": "lm_head"},
            {"lora_target": "k_proj,up_proj", "use_rslora": True, "lora_rank": 3},
        ),
    ],
)
def test_a_new_adapter_above_an_old_one(tiny, tmp_path, family, old, new):
    below = fit(load(tiny(family), **old))
    below.save(tmp_path / "below")
    above, again = (load(tmp_path / "below", create_new_adapter=True, **new) for _ in range(2))
    assert above.decoder.name == below.decoder.name
    sizes = [
        [m.numel() for m in x.weights.masters.values()] for x in (above, load(tiny(family), **new))
    ]
    assert sizes[0] == sizes[1]
    torch.testing.assert_close(above.weights.masters, again.weights.masters, rtol=0, atol=0)
    start = above.weights.snapshot()
    plain = saved_plain(fit(above), tmp_path / "above")
    assert_follows(above, plain)
    assert_samples_as(above, plain)
    with above.weights.swapped(start):
        np.testing.assert_allclose(logprobs(above), logprobs(below), rtol=0, atol=1e-4)


def test_an_adapter_that_is_trained_further_keeps_its_settings(llama, tmp_path):
    load(llama, use_dora=True, lora_rank=4).save(tmp_path)
    settled = {"lora_rank": 4, "lora_alpha": 8, "use_rslora": False, "use_dora": True}
    assert fit(load(tmp_path)).adapter_options == settled
    with pytest.raises(strop.StropError, match="can't join adapters that have DoRA"):
        load(tmp_path, create_new_adapter=True)


@pytest.mark.parametrize(
    ("family", "tuner", "dtype"),
    [("qwen3", "lora", "float16"), ("qwen3", "full", "bfloat16"), ("gpt2", "freeze", "float16")],
)
def test_half_precision_with_upcast_norms(tiny, monkeypatch, family, tuner, dtype):
    monkeypatch.setattr("strop.model.loading.select_kernels", lambda *_: Kernels())
    model = load(tiny(family), tuner_type=tuner, dtype=dtype, upcast_layernorm=True)
    for name, parameter in model.network.named_parameters():
        is_wide = any(part in name for part in ("norm", "ln_", "lora_"))
        assert parameter.dtype is (torch.float32 if is_wide else getattr(torch, dtype))
    exact = load(tiny(family), tuner_type=tuner)
    assert model.decoder.name == exact.decoder.name
    half, full = (torch.cat([g.flatten() for g in gradients(m).values()]) for m in (model, exact))
    assert (half - full).norm() < 0.1 * full.norm()


def test_upcast_norms_in_the_cpu_kernels(llama):
    losses = [
        backward(load(llama, dtype=d, upcast_layernorm=True)) for d in ("bfloat16", "float32")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "settings",
    [
        {"additional_target": "embed_tokens"},
        {"additional_target": "embed_tokens,lm_head"},
        {"tuner_type": "freeze"},
        {"create_new_adapter": True},
    ],
)
def test_new_tokens_are_trained_and_saved(tiny, tmp_path, family, settings):
    start = tiny(family)
    if "create_new_adapter" in settings:
        fit(load(start)).save(start := tmp_path / "below")
    model = load(start, add_special_tokens=["<new>"], **settings)
    sample = make_sample(0, [5, VOCABULARY, 6, VOCABULARY], [(1, 4)])
    for _, readout in model.micro_batches([sample], 100):
        readout.logprobs.sum().backward()
    assert len(model.weights.unlearnt) == (1 if family == "llama" else 2)
    assert all(part.master.grad[part.rows].any() for part in model.weights.unlearnt)
    fit(model).save(tmp_path / "tuned")
    loaded = strop.load(tmp_path / "tuned", dtype="float32").model
    np.testing.assert_allclose(*(m.logprobs([sample], 100) for m in (loaded, model)), atol=1e-4)
