"""The engines against Transformers' `generate`."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import strop
from strop.engine import Request, engine_for
from strop.kernels import Kernels
from strop.options import SamplingOptions
from support import FAMILIES, SMOLLM, VOCABULARY, chat, plain_twin, train_options, trainable_model


def branching_prompts():
    random = np.random.default_rng(0)
    shared = random.integers(4, VOCABULARY, 70).tolist()
    sizes = (70, 5), (64, 0), (40, 30), (0, 1), (70, 26), (0, 33)
    return [shared[:kept] + random.integers(4, VOCABULARY, own).tolist() for kept, own in sizes]


PROMPTS = branching_prompts()


def plain_greedy(network, prompts, stop_ids, count=40, **settings):
    outputs = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        output = network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=count,
            eos_token_id=stop_ids,
            **settings,
        )
        outputs.append(output[0, len(prompt) :].tolist())
    return outputs


def greedy(engine, prompts=PROMPTS, count=40, **settings):
    groups = engine.generate(prompts, n=2, temperature=0, max_new_tokens=count, **settings)
    assert all(first.token_ids == second.token_ids for first, second in groups)
    return [group[0].token_ids for group in groups]


def assert_all_pages_came_back(engine):
    scheduler = engine.scheduler
    assert (scheduler.pool.free, scheduler.running) == (scheduler.pool.capacity, [])
    assert not scheduler.waiting


def count_tokens_run(engine, monkeypatch):
    counts, logits = [], engine.runner.logits

    def counting(spans, wanted):
        counts.append(sum(span.end - span.start for span in spans))
        return logits(spans, wanted)

    monkeypatch.setattr(engine.runner, "logits", counting)
    return counts


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_equals_transformers(tiny, family):
    model = trainable_model(tiny(family))
    # Where LongRoPE switches, Transformers 5.17 drops its cache and the earlier tokens with it.
    settings = {"use_cache": family != "phi3"}
    expected = plain_greedy(plain_twin(model), PROMPTS, model.renderer.stop_ids, **settings)
    roomy = engine_for(model, train_options("-"))
    assert greedy(roomy) == expected
    if FAMILIES[family][0] != "padded":
        assert greedy(roomy) == expected  # from a warm prefix cache
        tight = engine_for(model, train_options("-", kv_cache_tokens=256, max_step_tokens=23))
        assert greedy(tight) == expected
        assert tight.scheduler.preemptions > 0
        assert_all_pages_came_back(tight)
        assert (
            greedy(engine_for(model, train_options("-", infer_backend="transformers"))) == expected
        )


def test_greedy_with_the_reference_kernels_of_older_gpus(tiny, monkeypatch):
    monkeypatch.setattr("strop.model.loading.select_kernels", lambda *_: Kernels())
    model = trainable_model(tiny("mistral"))
    engine = engine_for(model, train_options("-", kv_cache_tokens=256, max_step_tokens=23))
    assert greedy(engine) == plain_greedy(plain_twin(model), PROMPTS, model.renderer.stop_ids)


def test_greedy_on_smollm():
    engine = strop.load(SMOLLM, dtype="float32", kv_cache_tokens=160, max_step_tokens=30)
    questions = (
        "What is the capital of France?",
        "Count from one to twenty.",
        "Why is the sky blue?",
    )
    prompts = [chat(question) for question in questions]
    ids = [engine.renderer.prompt_ids(prompt) for prompt in prompts]
    plain = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    expected = plain_greedy(plain, ids, engine.renderer.stop_ids, count=30)
    assert greedy(engine, prompts, 30) == greedy(engine, prompts, 30) == expected
    assert engine.scheduler.preemptions > 0
    answer = engine.generate(prompts[:1], temperature=0, max_new_tokens=30)[0][0]
    assert (answer.text, answer.finish_reason) == ("The capital of France is Paris.", "stop")
    assert answer.token_ids[-1] == engine.renderer.tokenizer.eos_token_id


def test_repetition_penalty_and_minimum_length_equal_transformers(llama):
    engine, settings = (
        strop.load(llama, dtype="float32"),
        {"repetition_penalty": 1.7, "min_new_tokens": 9},
    )
    engine.renderer.stop_ids += [tokens[3] for tokens in greedy(engine, repetition_penalty=1.7)]
    plain = AutoModelForCausalLM.from_pretrained(llama)
    expected = plain_greedy(plain, PROMPTS, engine.renderer.stop_ids, **settings)
    assert greedy(engine, **settings) == expected
    assert min(map(len, expected)) > 9


def test_prefixes_are_computed_once(llama, monkeypatch):
    engine = strop.load(llama, dtype="float32")
    counts = count_tokens_run(engine, monkeypatch)
    prompts = [PROMPTS[0], PROMPTS[4]]  # 75 and 96 tokens, of which two pages are the same
    engine.generate(prompts, n=8, max_new_tokens=1)
    engine.generate(prompts, n=8, max_new_tokens=1)
    assert counts == [75 + 32, 11 + 32]


@pytest.fixture(scope="module")
def model(llama):
    return trainable_model(llama)


def sampled(engine, prompts=PROMPTS, **settings):
    groups = engine.generate(prompts, **{"n": 3, "max_new_tokens": 30, "seed": 1} | settings)
    return [[completion.token_ids for completion in group] for group in groups]


@pytest.fixture(scope="module")
def drawn_without_limits(model):
    return sampled(engine_for(model, train_options("-")))


@given(
    cache=st.integers(130, 600),
    step=st.integers(1, 200),
    batch=st.integers(1, 20),
    overlaps=st.booleans(),
)
def test_scheduling_never_changes_what_a_seed_draws(
    model, drawn_without_limits, cache, step, batch, overlaps
):
    limits = {"kv_cache_tokens": cache, "max_step_tokens": step, "max_batch_size": batch}
    engine = engine_for(model, train_options("-", **limits))
    engine.overlaps = overlaps
    assert sampled(engine) == drawn_without_limits
    assert_all_pages_came_back(engine)


def overlapping(model):
    engine = engine_for(model, train_options("-"))
    engine.overlaps = True
    return engine


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "min_new_tokens": 5, "top_logprobs": 2},
        {"stop": ["a", "b", "c", "d"]},
        {"regex": "[a-z]{3,9}"},
    ],
)
def test_overlapped_steps_give_the_same_completions(model, settings):
    serial, settings = engine_for(model, train_options("-")), settings | {"n": 2, "seed": 0}
    serial.overlaps, engine = False, overlapping(model)
    both = (one.generate(PROMPTS, max_new_tokens=40, **settings) for one in (engine, serial))
    for ours, theirs in zip(*(chain(*groups) for groups in both), strict=True):
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
        assert len(ours.top_logprobs) == len(theirs.top_logprobs)
    assert_all_pages_came_back(engine)


def test_pages_that_overlapped_steps_fill_are_reused(model, monkeypatch):
    engine = overlapping(model)
    answer = engine.generate([[5] * 30], max_new_tokens=40, ignore_eos=True)[0][0]
    counts = count_tokens_run(engine, monkeypatch)
    engine.generate([[5] * 30 + answer.token_ids], max_new_tokens=1)
    assert counts == [70 - 64]


@pytest.mark.parametrize("disturbance", ["update", "cancel"])
def test_a_draw_that_is_thrown_away_is_made_again(model, disturbance):
    engine, options = overlapping(model), SamplingOptions(max_new_tokens=9, seed=3)
    expected = engine.complete([Request(PROMPTS[0], options)])[0][0].token_ids
    with engine.session() as session:
        (sequences,) = session.submit([Request(PROMPTS[0], options)])
        for _ in range(4):
            session.step()
        assert sequences[0].awaited is not None
        if disturbance == "update":
            engine.update_weights()
        else:
            session.cancel(sequences)
            session.resume(sequences)
        while session.unfinished:
            session.step()
    assert sequences[0].completion.token_ids == expected


def test_seeds(model):
    engine = engine_for(model, train_options("-"))
    together = sampled(engine)
    assert sampled(engine, PROMPTS[2:3]) == together[2:3]
    assert sampled(engine, seed=2) != together
    assert sampled(engine, seed=None) != sampled(engine, seed=None)
    repeated = sampled(engine, [PROMPTS[0]] * 2)
    assert len({tuple(tokens) for group in repeated for tokens in group}) == 6
    assert sampled(engine_for(model, train_options("-", infer_backend="transformers"))) == together


def test_threads_share_one_engine(model):
    engine = engine_for(model, train_options("-"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: sampled(engine, [prompt])[0], PROMPTS))
    assert results == sampled(engine)


def test_an_updated_engine_equals_a_fresh_one(llama):
    model = trainable_model(llama)
    engine = engine_for(model, train_options("-"))
    before = greedy(engine)
    for master in model.weights.masters.values():
        master.data *= 3
    model.weights.publish()
    assert (
        greedy(engine)
        == plain_greedy(plain_twin(model), PROMPTS, model.renderer.stop_ids)
        != before
    )


def test_an_interrupted_step_leaves_no_unwritten_page_in_the_cache(model, monkeypatch):
    engine = engine_for(model, train_options("-"))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.runner, "logits", interrupt)
        sampled(engine)
    assert_all_pages_came_back(engine)
    assert sampled(engine) == sampled(engine_for(model, train_options("-")))


def test_leaving_a_stream_frees_its_pages(model):
    engine = engine_for(model, train_options("-", max_batch_size=4))
    stream = engine.stream(PROMPTS, n=2, max_new_tokens=50, seed=0)
    next(stream)
    stream.close()
    assert_all_pages_came_back(engine)


def test_sleep_and_wake(model):
    engine = engine_for(model, train_options("-"))
    before = sampled(engine)
    engine.sleep()
    assert not any(cache.keys.numel() for cache in engine.runner.caches.values())
    with pytest.raises(strop.StropError, match="asleep"):
        sampled(engine)
    engine.wake()
    assert sampled(engine) == before


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([[]], {}, "has 0 tokens"),
        ([[5] * 512], {}, "has 512 tokens"),
        ([[5], [VOCABULARY]], {}, "Prompt 1 has a token id outside"),
        (chat("Hi"), {}, "Put a single prompt in a list"),
        ([[{"role": "usr", "content": "Hi"}]], {}, "Did you mean 'user'"),
        (["Hi"], {"max_tokens": 5}, "Did you mean 'max_new_tokens'"),
        (["Hi"], {"top_p": 0}, "top_p should be greater than 0"),
        (["Hi"], {"max_new_tokens": 200}, "KV cache holds 128"),
    ],
)
def test_bad_requests(model, prompts, settings, message):
    engine = engine_for(model, train_options("-", kv_cache_tokens=128))
    with pytest.raises(strop.StropError, match=message):
        engine.generate(prompts, **settings)
    assert_all_pages_came_back(engine)


def test_a_completion_ends_at_the_models_limit(model):
    engine = engine_for(model, train_options("-"))
    completion = engine.generate([[5] * 509], max_new_tokens=9, min_new_tokens=9)[0][0]
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")
