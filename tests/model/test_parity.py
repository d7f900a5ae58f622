"""A Stream gives the log-probs and gradients of each sample run alone through the plain model."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from strop.kernels import Kernels
from strop.objectives.sft import SftObjective
from strop.training.passes import run_batch
from support import (
    FAMILIES,
    SMOLLM,
    chat,
    plain_logprobs,
    plain_twin,
    sample_trees,
    samples_of,
    take_gradients,
    trainable_model,
)

budgets = st.sampled_from([1, 30, 70, 10_000])


@functools.cache
def pair(folder, tuner):
    model = trainable_model(folder, tuner_type=tuner)
    return model, plain_twin(model)


def assert_parity(model, plain, samples, budget):
    expected = [plain_logprobs(plain, sample) for sample in samples]
    weights = torch.from_numpy(np.concatenate([sample.loss_weights for sample in samples]))
    loss = -(torch.cat(expected) * weights).sum() / weights.sum()
    loss.backward()
    measured = run_batch(model, SftObjective(), samples, budget)
    gradients = take_gradients(model.weights.masters)
    expected_gradients = take_gradients(dict(plain.named_parameters()))

    assert measured.values()["loss"] == pytest.approx(loss.item(), abs=1e-4)
    for actual, wanted in zip(model.logprobs(samples, budget), expected, strict=True):
        np.testing.assert_allclose(actual, wanted.detach(), rtol=0, atol=1e-4)
    # Relative to the largest gradient, so that small gradients can't pass by being small.
    scale = min(1, max(gradient.abs().max().item() for gradient in expected_gradients.values()))
    torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=1e-4 * scale)


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=15)
@given(samples=sample_trees(), budget=budgets)
def test_random_trees(tiny, family, tuner, samples, budget):
    model, plain = pair(tiny(family), tuner)
    assert model.decoder.name == FAMILIES[family][0]
    assert_parity(model, plain, samples, budget)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "bloom"])
def test_with_activation_checkpointing(tiny, family):
    model = trainable_model(tiny(family))
    model.decoder.checkpoint_activations()
    check_on_trees(model)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_with_the_reference_kernels_of_older_gpus(tiny, monkeypatch, tuner):
    monkeypatch.setattr("strop.model.loading.select_kernels", lambda *_: Kernels())
    model = trainable_model(tiny("qwen2"), tuner_type=tuner)
    assert (model.decoder.name, model.kernels.name) == ("fused", "reference")
    check_on_trees(model)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_head_in_many_chunks(llama, tuner):
    model = trainable_model(llama, tuner_type=tuner)
    model.head.chunk_rows = 5
    check_on_trees(model)


def check_on_trees(model):
    plain = plain_twin(model)

    @settings(max_examples=10)
    @given(samples=sample_trees(), budget=budgets)
    def check(samples, budget):
        assert_parity(model, plain, samples, budget)

    check()


def smollm_samples(model):
    story = "Tom has 3 boxes with 12 pencils each, and gives 5 pencils to Ann. How many are left?"
    rows = [
        {"messages": chat(story, "3 * 12 = 36, and 36 - 5 = 31.")},
        {"messages": chat(story, "3 * 12 = 36 pencils are left.", "Sure?", "No: 31.")},
        {"prompt": "Name a colour.", "completion": "Blue is a colour."},
    ]
    return samples_of(model.network.config.name_or_path, rows)


def test_smollm():
    model = trainable_model(SMOLLM)
    assert model.decoder.name == "fused"
    plain, samples = plain_twin(model), smollm_samples(model)
    assert_parity(model, plain, samples, budget=20)
    assert_parity(model, plain, samples, budget=1000)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_smollm_gradients_in_bfloat16_follow_float32(tuner):
    gradients = []
    for dtype in "float32", "bfloat16":
        model = trainable_model(SMOLLM, dtype=dtype, tuner_type=tuner)
        assert model.decoder.name == "fused"
        run_batch(model, SftObjective(), smollm_samples(model), 1000)
        gradients.append(
            torch.cat([g.flatten() for g in take_gradients(model.weights.masters).values()])
        )
    assert gradients[1].dtype is torch.float32
    assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[0].norm()
