import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import strop
from strop.data.sample import make_sample
from strop.model.hardware import fastest_dtype
from support import FAMILIES, ROTARY, plain_logprobs, write_tiny_model

SAMPLES = [make_sample(0, [5, 6, 7, 8, *range(start, start + 30)], [(2, 34)]) for start in (9, 90)]


def assert_follows(model, plain):
    for sample, actual in zip(SAMPLES, model.logprobs(SAMPLES, 100), strict=True):
        np.testing.assert_allclose(actual, plain_logprobs(plain, sample).detach(), atol=1e-4)


def test_a_model_that_only_looks_like_llama_is_caught_and_announced(tiny, capsys):
    assert strop.load(tiny("granite"), dtype="float32").model.decoder.name == "attention"
    assert "slower 'attention' path: the 'fused' path is" in capsys.readouterr().err


def test_hidden_recurrent_state_is_caught_without_the_config(tiny, monkeypatch):
    monkeypatch.setattr("strop.model.decoder.require_plain_attention", lambda config: None)
    assert strop.load(tiny("lfm2"), dtype="float32").model.decoder.name == "padded"


def test_the_check_reaches_past_a_long_sliding_window(tmp_path, monkeypatch):
    folder = write_tiny_model(tmp_path, "mistral", sliding_window=400)
    model = strop.load(folder, dtype="float32").model
    assert (model.decoder.name, model.network.config.sliding_window) == ("fused", 400)
    monkeypatch.setattr("strop.model.fused.window_of", lambda *_: 2**30)
    assert strop.load(folder, dtype="float32").model.decoder.name == "attention"


def test_an_unknown_head_falls_back_to_the_models_own_logits(llama, monkeypatch):
    forward = LlamaForCausalLM.forward

    def with_odd_head(self, *arguments, **keywords):
        output = forward(self, *arguments, **keywords)
        output.logits = output.logits.sin()
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", with_odd_head)
    model = strop.load(llama, dtype="float32").model
    assert model.decoder.name == "padded"
    assert_follows(model, AutoModelForCausalLM.from_pretrained(llama))


@pytest.mark.parametrize("family", ["llama", "gpt2", "granite"])
def test_auto_dtype_is_the_fastest_for_the_path_taken(tiny, family):
    model = strop.load(tiny(family), device="cpu").model
    assert model.dtype is fastest_dtype(torch.device("cpu"), fused=family == "llama")


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        (
            {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "lora_dropout": 0.5},
            "fused",
        ),
        ({"target_modules": ["k_proj", "up_proj"], "rank_pattern": {"k_proj": 3}}, "fused"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, "fused"),
        ({"target_modules": "all-linear", "use_dora": True}, "attention"),
    ],
)
def test_adapters_made_elsewhere(tiny, tmp_path, settings, path):
    base = AutoModelForCausalLM.from_pretrained(tiny("qwen3"))
    plain = get_peft_model(base, LoraConfig(init_lora_weights=False, **settings)).eval()
    plain.save_pretrained(tmp_path)
    model = strop.load(tmp_path, dtype="float32").model
    assert model.decoder.name == path
    assert_follows(model, plain)


def drop_a_tensor(file):
    tensors = load_file(file)
    del tensors[max(tensors)]
    save_file(tensors, file, metadata={"format": "pt"})


def test_missing_weights_are_an_error(llama, tmp_path):
    broken = shutil.copytree(llama, tmp_path / "model")
    drop_a_tensor(broken / "model.safetensors")
    with pytest.raises(strop.StropError, match="lacks 1 of its weights"):
        strop.load(broken)

    adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), LoraConfig())
    adapter.save_pretrained(tmp_path / "adapter")
    drop_a_tensor(tmp_path / "adapter/adapter_model.safetensors")
    with pytest.raises(strop.StropError, match="missing adapter keys"):
        strop.load(tmp_path / "adapter")


def test_pickled_weights_are_not_loaded(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(strop.StropError, match="safetensors"):
        strop.load(folder)


def test_a_models_own_code_runs_only_when_asked_for(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(strop.StropError) as refusal:
        strop.load(folder)
    assert not (tmp_path / "ran").exists()
    assert refusal.match("custom code")


def test_folders_that_are_not_models(llama, tmp_path):
    with pytest.raises(strop.StropError, match="no model folder"):
        strop.load(tmp_path / "absent")
    with pytest.raises(strop.StropError, match=r"holds no config\.json"):
        strop.load(tmp_path)
    shutil.copy(Path(llama, "config.json"), tmp_path)
    with pytest.raises(strop.StropError, match="tokenizer"):
        strop.load(tmp_path)


@pytest.mark.parametrize("family", ["smollm3", "helium", "ernie4_5"])
def test_a_small_difference_is_caught_in_bfloat16_too(tmp_path, monkeypatch, family):
    """Their RoPE differs from Llama's, which moves these logits less than bf16's rounding does."""
    settings = ROTARY | {"num_hidden_layers": 4, "head_dim": 16, "initializer_range": 0.02}
    monkeypatch.setitem(FAMILIES, family, ("attention", settings))
    model = strop.load(write_tiny_model(tmp_path, family), dtype="bfloat16").model
    assert model.decoder.name == "attention"


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_deep_models_keep_the_fused_path_in_bfloat16(tmp_path, family):
    settings = {"num_hidden_layers": 80, "initializer_range": 0.02}
    settings |= {"layer_types": None} if family == "qwen2" else {}
    model = strop.load(write_tiny_model(tmp_path, family, **settings), dtype="bfloat16").model
    assert model.decoder.name == "fused"
