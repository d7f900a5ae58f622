"""Prefix tuning against PEFT's."""

import pytest

import strop
from model.checks import (
    all_plain_logprobs,
    assert_close_gradients,
    assert_follows,
    assert_samples_as,
    fit,
    gradients,
    load,
    saved_plain,
)
from strop.data.sample import make_sample
from strop.model import Scoring


@pytest.mark.parametrize(("family", "length"), [("llama", 40), ("qwen3", 5), ("gpt2", 32)])
def test_a_prefix_is_trained_sampled_and_saved_as_in_peft(tiny, tmp_path, family, length):
    model = fit(load(tiny(family), tuner_type="prefix", num_virtual_tokens=length))
    plain = saved_plain(model, tmp_path)
    assert_follows(model, plain)
    assert_follows(load(tmp_path, tuner_type="prefix"), plain)
    assert_samples_as(model, plain)
    loaded = strop.load(tmp_path, dtype="float32").model
    assert_samples_as(loaded, plain, kv_cache_tokens=160, max_step_tokens=23)

    weight = plain.prompt_encoder["default"].embedding.weight.requires_grad_()
    (-all_plain_logprobs(plain).mean()).backward()
    expected = {name: weight.grad.view_as(m) for name, m in model.weights.masters.items()}
    assert_close_gradients(gradients(model), expected)
    model.decoder.checkpoint_activations()
    assert_close_gradients(gradients(model, budget=20), expected)


def test_a_prefix_takes_some_of_the_learned_positions(tiny):
    model = load(tiny("gpt2"), tuner_type="prefix")
    with pytest.raises(strop.StropError, match="room for 492 tokens"):
        model.logprobs([make_sample(0, [5] * 500, [(1, 500)])], 1000)


def test_where_a_prefix_does_not_fit(tiny, llama, tmp_path):
    with pytest.raises(strop.StropError, match="padded path"):
        load(tiny("bloom"), tuner_type="prefix")
    with pytest.raises(strop.StropError, match="score head"):
        load(llama, Scoring("score"), tuner_type="prefix")
    load(llama, tuner_type="prefix").save(tmp_path)
    with pytest.raises(strop.StropError, match="is a prefix"):
        load(tmp_path)
    with pytest.raises(strop.StropError, match="Only the built-in engine"):
        strop.load(tmp_path, infer_backend="transformers")
