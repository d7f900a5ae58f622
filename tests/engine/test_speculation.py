"""Speculation, int8 weights and replayed passes against plain decoding."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import strop
from strop.engine import engine_for
from strop.engine.pacing import Pacer
from support import VOCABULARY, sums, train_options, trainable_model, write_tiny_model

PHRASE = np.random.default_rng(0).integers(4, VOCABULARY, 12).tolist()
PROMPTS = [PHRASE * 6, PHRASE * 3 + [7, 8], [9]]
SAMPLING = {
    "greedy": {"temperature": 0},
    "cut": {"temperature": 0.3, "top_k": 3, "repetition_penalty": 1.1, "stop": "a"},
    "plain": {"temperature": 0.1},
}


@pytest.fixture
def always_speculates(monkeypatch):
    monkeypatch.setattr(Pacer, "note", lambda *_: None)
    monkeypatch.setattr("strop.engine.pacing.SMALL_BATCH", 999)


def draws(engine, sampling="plain", prompts=PROMPTS):
    groups = engine.generate(prompts, n=2, max_new_tokens=70, seed=0, **SAMPLING[sampling])
    return [completion for group in groups for completion in group]


def assert_same(actual, expected):
    assert [(c.token_ids, c.text) for c in actual] == [(c.token_ids, c.text) for c in expected]
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-4)


@pytest.mark.usefixtures("always_speculates")
@pytest.mark.parametrize("guesser", ["ngram", "draft"])
@pytest.mark.parametrize("limits", [{}, {"kv_cache_tokens": 320, "max_step_tokens": 24}])
def test_guesses_leave_the_output_as_it_is(llama, tmp_path, guesser, limits):
    name = guesser if guesser == "ngram" else write_tiny_model(tmp_path, "llama", rms_norm_eps=1e-3)
    plain = strop.load(llama, dtype="float32")
    engine = strop.load(llama, dtype="float32", speculative_model=name, **limits)
    for sampling in SAMPLING:
        assert_same(draws(engine, sampling), draws(plain, sampling))
    assert 0 < engine.speculation.accepted < engine.speculation.guessed
    assert engine.cache_use()[0] == 0
    # Pages that held wrong guesses must not be offered to a later prompt.
    longer = [PROMPTS[0] + draws(plain)[0].token_ids]
    assert_same(draws(engine, prompts=longer), draws(plain, prompts=longer))


@pytest.mark.usefixtures("always_speculates")
def test_a_perfect_draft_is_always_accepted(llama):
    engine = strop.load(llama, dtype="float32", speculative_model=llama, max_step_tokens=40)
    draws(engine, "greedy")
    assert engine.speculation.accepted > 0.95 * engine.speculation.guessed > 200


@pytest.mark.usefixtures("always_speculates")
def test_a_learned_prefix_takes_guesses(llama):
    model, options = trainable_model(llama, tuner_type="prefix"), train_options(llama)
    engine = engine_for(model, options.model_copy(update={"speculative_model": llama}))
    assert_same(draws(engine), draws(engine_for(model, options)))


def test_a_draft_needs_the_same_tokenizer(llama, tmp_path):
    other = write_tiny_model(tmp_path, "llama")
    text = (tmp_path / "tokenizer.json").read_text(encoding="utf-8")
    swapped = text.replace('"a":', '"_B_":').replace('"b":', '"a":').replace('"_B_":', '"b":')
    (tmp_path / "tokenizer.json").write_text(swapped, encoding="utf-8")
    with pytest.raises(strop.StropError, match="another tokenizer"):
        strop.load(llama, speculative_model=other)


def test_the_pacer_follows_what_pays():
    def share_of_speculation(steps, tokens):
        ways = []
        for _ in range(steps):
            ways.append(pacer.speculates)
            pacer.note(*((tokens, 1.5) if pacer.speculates else (1, 1)))
        return np.mean(ways)

    pacer = Pacer(batch_size=1)
    assert share_of_speculation(3000, tokens=1.1) < 0.03
    share_of_speculation(1100, tokens=3)
    assert share_of_speculation(3000, tokens=3) > 0.97
    pacer = Pacer(batch_size=32)
    assert share_of_speculation(500, tokens=1.1) == 0


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_replays_equal_passes_and_follow_updates(tiny, family, dtype):
    model = trainable_model(tiny(family), dtype=dtype)
    engine, plain = (engine_for(model, train_options(tiny(family))) for _ in range(2))
    plain.runner.replays.record = None
    before = draws(engine)
    assert engine.runner.replays.recorded
    assert before == draws(plain)
    for master in model.weights.masters.values():
        master.data *= 3
    model.weights.publish()
    after = draws(engine)
    assert after == draws(plain)
    assert after != [replace(c, weight_version=after[0].weight_version) for c in before]


def test_int8_is_near_the_model_and_leaves_it_as_it_is(llama):
    model = trainable_model(llama)
    weights = [parameter.clone() for parameter in model.network.parameters()]
    exact, rounded = (
        engine_for(model, train_options(llama, int8_weights=int8)).generate(
            PROMPTS, temperature=0, max_new_tokens=1
        )
        for int8 in (False, True)
    )
    gaps = [abs(a[0].logprobs[0] - b[0].logprobs[0]) for a, b in zip(exact, rounded, strict=True)]
    assert 1e-5 < max(gaps) < 0.05
    assert all(map(torch.equal, weights, model.network.parameters()))


def test_int8_is_refused_off_the_fused_path(tiny):
    with pytest.raises(strop.StropError, match="int8_weights needs the fused path"):
        strop.load(tiny("gpt2"), int8_weights=True)


def test_rollouts_in_int8_are_trained_on_in_full_precision(llama, tmp_path):
    def lengths(completions, **_):
        return [float(len(str(completion))) for completion in completions]

    settings = {"stage": "grpo", "model": llama, "dataset": sums(4), "reward_funcs": lengths}
    settings |= {"max_steps": 3, "batch_size": 2, "max_completion_length": 8, "dtype": "float32"}
    run = strop.train(
        **settings,
        learning_rate=1e-2,
        int8_weights=True,
        speculative_model="ngram",
        output_dir=tmp_path,
    )
    assert all(1e-4 < step["logprob_gap"] < 0.05 for step in run.metrics)
