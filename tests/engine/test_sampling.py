"""Sampled tokens follow the stated distribution, and end where they should."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    AutoModelForCausalLM,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import strop
from support import BOS, END, EOS, VOCABULARY

PROMPT = list(range(20, 120, 3))


@pytest.fixture(scope="module")
def engine(llama):
    return strop.load(llama, dtype="float32")


@torch.no_grad()
def stated_logprobs(network, completion, settings):
    """The next token's distribution, by Transformers' processors and OpenAI's penalty formula."""
    ids = torch.tensor([PROMPT + completion])
    logits = network(ids).logits[:, -1]
    logits = RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0))(ids, logits)
    counts = torch.bincount(ids[0, len(PROMPT) :], minlength=VOCABULARY)
    logits -= counts * settings.get("frequency_penalty", 0) + (counts > 0) * settings.get(
        "presence_penalty", 0
    )
    warpers = {
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }
    for name, warper in warpers.items():
        if name in settings:
            logits = warper(settings[name])(ids, logits)
    return logits[0].double().log_softmax(-1).numpy()


SETTINGS = [
    {},
    {"temperature": 0.6},
    {"top_k": 12},
    {"top_p": 0.7, "temperature": 1.4},
    {"min_p": 0.2},
    {"repetition_penalty": 2.0, "top_k": 80, "top_p": 0.9, "min_p": 0.05, "temperature": 0.8},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_frequencies(engine, llama, settings):
    draws = 20_000
    expected = np.exp(stated_logprobs(AutoModelForCausalLM.from_pretrained(llama), [], settings))
    (group,) = engine.generate([PROMPT], n=draws, max_new_tokens=1, seed=0, **settings)
    counts = np.bincount([completion.token_ids[0] for completion in group], minlength=VOCABULARY)
    assert counts[expected == 0].sum() == 0
    assert chisquare(counts[expected > 0], draws * expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings",
    [*SETTINGS, {"presence_penalty": -2.0, "frequency_penalty": 0.4, "top_k": 9}],
    ids=str,
)
def test_logprobs_are_those_of_the_stated_distribution(engine, llama, settings):
    network = AutoModelForCausalLM.from_pretrained(llama)
    for completion in engine.generate([PROMPT], n=2, max_new_tokens=25, seed=0, **settings)[0]:
        ids = completion.token_ids
        expected = [stated_logprobs(network, ids[:i], settings)[ids[i]] for i in range(len(ids))]
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


def test_every_eos_id_stops(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [50, 60]}))
    engine = strop.load(folder, dtype="float32")
    (group,) = engine.generate([PROMPT], n=100, max_new_tokens=100, temperature=5, seed=0)
    stopped = [completion for completion in group if completion.finish_reason == "stop"]
    assert {completion.token_ids[-1] for completion in stopped} == {50, 60, EOS, END}
    assert not any({50, 60, EOS, END} & set(completion.token_ids[:-1]) for completion in group)
    assert all(c.text == engine.renderer.decode(c.token_ids[:-1]) for c in stopped)


@pytest.mark.parametrize("span", [(10, 11), (20, 24)])
def test_stop_strings_and_streaming(engine, span):
    """Random bytes make many split and broken characters."""
    settings = {"n": 8, "max_new_tokens": 60, "seed": 3}
    (whole,) = engine.generate([PROMPT], **settings)
    stop = [c.text[slice(*span)] for c in whole[:4] if "\ufffd" not in c.text[slice(*span)]]
    stop = [text for text in [*stop, whole[4].text[30:34]] if text]
    (cut,) = engine.generate([PROMPT], stop=stop, **settings)
    assert any(len(short.text) < len(long.text) for short, long in zip(cut, whole, strict=True))
    for short, long in zip(cut, whole, strict=True):
        starts = [long.text.index(text) for text in stop if text in long.text]
        assert short.text == long.text[: min(starts, default=None)]
        assert short.token_ids == long.token_ids[: len(short.token_ids)]
        assert short.finish_reason == ("stop" if starts else long.finish_reason)
    for expected, extra in (whole, {}), (cut, {"stop": stop}):
        deltas = list(engine.stream([PROMPT], **settings, **extra))
        joined = ["".join(delta.text for delta in deltas if delta.sample == i) for i in range(8)]
        assert joined == [completion.text for completion in expected]
        assert sum(delta.completion is not None for delta in deltas) == 8 < len(deltas)


def test_rendered_text_does_not_get_a_second_bos(engine):
    messages = [{"role": "user", "content": "Hi"}]
    text = engine.renderer.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert engine.renderer.text_ids(text) == engine.renderer.prompt_ids(messages)
    assert (
        engine.renderer.text_ids(text).count(BOS) == engine.renderer.text_ids("Hi").count(BOS) == 1
    )
