"""Sampled tokens follow the stated distribution, and end where they should."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    MinPLogitsWarper,
    PreTrainedTokenizerFast,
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
    for token, bias in settings.get("logit_bias", {}).items():
        logits[0, token] += bias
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
    [
        *SETTINGS,
        {"presence_penalty": -2.0, "frequency_penalty": 0.4, "top_k": 9},
        {"logit_bias": {30: 4.0, 31: -100}, "temperature": 0.7, "top_k": 3},
    ],
    ids=str,
)
def test_logprobs_are_those_of_the_stated_distribution(engine, llama, settings):
    network = AutoModelForCausalLM.from_pretrained(llama)
    settings = settings | {"n": 2, "max_new_tokens": 25, "seed": 0}
    (plain,), (listed,) = (engine.generate([PROMPT], top_logprobs=k, **settings) for k in (0, 4))
    for completion, with_top in zip(plain, listed, strict=True):
        ids = completion.token_ids
        stated = [stated_logprobs(network, ids[:i], settings) for i in range(len(ids))]
        expected = [row[token] for row, token in zip(stated, ids, strict=True)]
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)
        assert (with_top.token_ids, completion.top_logprobs) == (ids, [])
        for row, top in zip(stated, with_top.top_logprobs, strict=True):
            best = [token for token in np.argsort(-row)[:4] if np.isfinite(row[token])]
            assert [token for token, _ in top] == best
            np.testing.assert_allclose([value for _, value in top], row[best], atol=1e-4)


def test_ignore_eos(engine):
    settings = {"logit_bias": {EOS: 100}, "max_new_tokens": 4}
    assert engine.generate([PROMPT], **settings)[0][0].token_ids == [EOS]
    ((completion,),) = engine.generate([PROMPT], ignore_eos=True, **settings)
    assert completion.token_ids == [EOS] * 4
    assert (completion.text, completion.finish_reason) == ("", "length")


def test_only_a_continuation_keeps_the_leading_space_of_sentencepiece(llama, tmp_path):
    names = ["<s>", "</s>", "<unk>", "<think>", "▁", "▁b", *"abQ:A"]
    backend = Tokenizer(
        models.BPE({n: i for i, n in enumerate(names)}, [("▁", "b")], unk_token="<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(names[:4])
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}Q:{{ m.content }}A:"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    folder = shutil.copytree(llama, tmp_path / "model")
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    engine = strop.load(folder, dtype="float32")
    prompts = ["a", [BOS], [{"role": "user", "content": "a"}]]
    settings = {"logit_bias": {names.index("▁b"): 100}, "max_new_tokens": 2}
    expected = [" b b", "b b", "b b"]
    assert [group[0].text for group in engine.generate(prompts, **settings)] == expected
    deltas = list(engine.stream(prompts, **settings))
    assert ["".join(d.text for d in deltas if d.prompt == i) for i in range(3)] == expected
    assert engine.renderer.decode([BOS, 3, 5, EOS]) == "<think> b"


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
