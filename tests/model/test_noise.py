"""LoRA dropout and NEFTune."""

import numpy as np
import pytest
import torch

from model.checks import (
    SAMPLES,
    assert_close_gradients,
    assert_samples_as,
    backward,
    gradients,
    logprobs,
)
from strop.model.noise import NoisyPass, SeededDropout, noisy
from support import plain_logprobs, plain_twin, take_gradients, trainable_model

KINDS = [{"lora_dropout": 0.3}, {"neftune_noise_alpha": 10}]


def noisy_gradients(model, seed):
    with model.noise(seed):
        return gradients(model, budget=20)


@pytest.mark.parametrize("settings", [*KINDS, {"lora_dropout": 0.3, "use_dora": True}])
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_noise_depends_on_its_seed_alone(tiny, family, settings):
    model = trainable_model(tiny(family), **settings)
    state, first = torch.get_rng_state(), noisy_gradients(model, 1)
    assert torch.equal(torch.get_rng_state(), state)
    for other in noisy_gradients(model, 2), gradients(model, budget=20):
        assert not any(torch.equal(other[name], first[name]) for name in first)
    torch.manual_seed(5)
    torch.testing.assert_close(noisy_gradients(model, 1), first, rtol=0, atol=0)
    model.decoder.checkpoint_activations()
    assert_close_gradients(noisy_gradients(model, 1), first)


def test_noise_is_off_in_validation_the_engine_and_other_stages(llama):
    model = trainable_model(llama, **KINDS[0], **KINDS[1])
    assert model.decoder.name == "fused"
    quiet, plain = logprobs(model), plain_twin(model)
    with model.noise(1):
        np.testing.assert_array_equal(logprobs(model), quiet)
        assert_samples_as(model, plain)
    dpo = trainable_model(llama, stage="dpo", **KINDS[0], **KINDS[1])
    with dpo.noise(1):
        assert backward(dpo) == pytest.approx(-quiet.mean(), abs=1e-5)


def test_fused_dropout_equals_pefts_layers_with_the_same_masks(llama):
    model, sample = trainable_model(llama, lora_dropout=0.3), SAMPLES[0]
    plain = plain_twin(model)
    for fused, layer in zip(model.decoder.layers, plain.model.layers, strict=True):
        joined = {"qkv": "q k v", "out": "o", "gate_up": "gate up", "down": "down"}
        for projection, names in joined.items():
            holder = layer.self_attn if projection in ("qkv", "out") else layer.mlp
            for name in names.split():
                dropouts = getattr(holder, f"{name}_proj").lora_dropout
                dropouts["default"] = getattr(fused, projection).dropout
    sample = type(sample)(
        0, sample.token_ids, np.arange(len(sample.token_ids), dtype="f4").clip(0, 1)
    )
    with noisy(NoisyPass(seed=7, number=1, length=1)):
        plain_logprobs(plain, sample).mean().backward()
    with model.noise(7):
        for _, readout in model.micro_batches([sample], 1000):
            readout.logprobs.mean().backward()
    expected = take_gradients(dict(plain.named_parameters()))
    assert_close_gradients(take_gradients(model.weights.masters), expected)


def test_how_much_noise_there_is(llama):
    model = trainable_model(llama, neftune_noise_alpha=10)
    embed, ids = model.network.get_input_embeddings(), torch.arange(200)
    clean = embed(ids)
    with noisy(NoisyPass(seed=0, number=1, length=25)):
        jitter, kept = embed(ids) - clean, SeededDropout(0.2, 1)(torch.ones(100_000))
    assert jitter.abs().max().item() == pytest.approx(10 / (25 * 64) ** 0.5, rel=0.01)
    assert ((kept == 0).float().mean(), kept.mean()) == pytest.approx((0.2, 1), abs=0.01)
