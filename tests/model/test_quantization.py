"""QLoRA."""

import numpy as np
import pytest
import torch
from peft.utils.integrations import dequantize_module_weight

import strop
from model.checks import (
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
from support import take_gradients, train_options


@pytest.mark.parametrize(("family", "bits"), [("qwen2", 4), ("qwen2", 8), ("gpt2", "8")])
def test_qlora_equals_lora_on_the_rounded_weights(tiny, tmp_path, family, bits):
    model = fit(load(tiny(family), quantization_bit=bits))
    plain = saved_plain(model, tmp_path / "tuned")
    merged = load(tmp_path / "tuned", tuner_type="full")
    assert_follows(merged, plain)  # on the unquantized base
    assert np.abs(logprobs(merged) - logprobs(model)).max() > 1e-3

    network = plain.get_base_model()
    for name, layer in model.network.named_modules():
        if name.endswith(".base_layer"):
            assert layer.weight.dtype in (torch.uint8, torch.int8)
            rounded = dequantize_module_weight(layer)
            network.get_submodule(name).weight.data = rounded.T if family == "gpt2" else rounded
    assert_samples_as(model, plain)
    assert_follows(load(tmp_path / "tuned", quantization_bit=bits), plain)
    factors = {name: network.get_parameter(name).requires_grad_() for name in model.weights.masters}
    (-all_plain_logprobs(plain).mean()).backward()
    assert_close_gradients(gradients(model, budget=20), take_gradients(factors))


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_learns_in_bfloat16(llama, bits):
    assert fit(load(llama, quantization_bit=bits, dtype="bfloat16")).decoder.name == "attention"


def test_what_quantization_needs(llama, monkeypatch):
    with pytest.raises(ValueError, match="needs tuner_type lora or prefix"):
        train_options(llama, quantization_bit=4, tuner_type="full")
    monkeypatch.setattr("strop.model.quantization.find_spec", lambda name: None)
    with pytest.raises(strop.StropError, match=r"pip install '\.\[qlora\]'"):
        load(llama, quantization_bit=4)
