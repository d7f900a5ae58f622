"""What every engine must do, against plain Transformers. To add an engine, add it to ENGINES."""

import json
import re
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import strop
from outside import VLLM, real_vllm, write_wide_model
from rollout_servers import rollout_server
from strop.data.renderer import Renderer
from strop.engine import Request
from strop.engine.remote import connect
from strop.options import SamplingOptions
from strop.runs.source import locate
from support import END, EOS, VOCABULARY, chat, plain_twin, train_options, trainable_model

LONG = [0, *range(10, 250), *range(10, 50)]  # it fills blocks of a prefix cache
PROMPTS = [[0, 70, 80, 90], LONG]


@contextmanager
def loaded(model, **options):
    with closing(strop.load(model, dtype="float32", **options)) as engine:
        yield engine


@contextmanager
def vllm(model, **options):
    with real_vllm(), loaded(model, **VLLM, vllm_enable_lora=True, **options) as engine:
        yield engine


@contextmanager
def remote(model):
    with rollout_server(model, "--dtype", "float32") as server:
        options = train_options(model, **server.options)
        source = locate(options)
        with closing(connect(source, Renderer(source, options), options)) as engine:
            yield engine


# Each takes a model's folder, and gives a context with an engine that has weights of its own.
ENGINES = [
    pytest.param(partial(loaded, infer_backend="builtin"), id="builtin"),
    pytest.param(partial(loaded, infer_backend="transformers"), id="transformers"),
    pytest.param(remote, id="remote", marks=pytest.mark.slow),
    pytest.param(vllm, id="vllm", marks=pytest.mark.slow),
    pytest.param(
        partial(vllm, vllm_use_async_engine=True), id="vllm-async", marks=pytest.mark.slow
    ),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With sampling settings of its own, which must not be used."""
    folder = write_wide_model(tmp_path_factory.mktemp("contract"))
    own = {"temperature": 0.1, "top_k": 2, "repetition_penalty": 3.0, "max_new_tokens": 2}
    GenerationConfig(do_sample=True, eos_token_id=[EOS, END], **own).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def network(model):
    return AutoModelForCausalLM.from_pretrained(model).eval()


@pytest.fixture(scope="module", params=ENGINES)
def engine(request, model):
    with request.param(model) as engine:
        yield engine


@pytest.fixture
def updated(engine, model):
    """The same engine, which gets the model's own weights back afterwards."""
    yield engine
    engine.wake()
    update = trainable_model(model, tuner_type="full").weight_update()
    engine.load_weights(replace(update, version=0))


def trained(model, version, **options):
    """An update in which every trainable weight has moved, and the model that it describes."""
    trainer = trainable_model(model, **options)
    for master in trainer.weights.masters.values():
        master.data += 0.03 * torch.randn_like(master)
    trainer.weights.publish()
    return replace(trainer.weight_update(), version=version), plain_twin(trainer)


@torch.no_grad()
def distributions(network, prompt, tokens, **sampling):
    """The log-probs at each place."""
    options = SamplingOptions(**sampling)
    rows = network(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].double()
    for place, row in enumerate(rows):
        seen, penalty = list({*prompt, *tokens[:place]}), options.repetition_penalty
        row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        counts = torch.bincount(torch.tensor(tokens[:place]).long(), minlength=len(row))
        row -= options.frequency_penalty * counts + options.presence_penalty * (counts > 0)
        row[[EOS, END] if place < options.min_new_tokens else []] = -torch.inf
        for token, bias in options.logit_bias.items():
            row[token] += bias
        row /= options.temperature or 1
        if options.top_k > 0:
            row[row < row.topk(options.top_k).values[-1]] = -torch.inf
        ordered, order = row.softmax(0).sort(descending=True)
        beyond = (ordered.cumsum(0) - ordered >= options.top_p) & (options.top_p < 1)
        row[order[beyond | (ordered < options.min_p * ordered[0])]] = -torch.inf
    return rows.log_softmax(-1)


def assert_follows(engine, network, version=0, **sampling):
    groups = engine.generate(PROMPTS, n=2, max_new_tokens=6, seed=0, **sampling)
    for prompt, group in zip(PROMPTS, groups, strict=True):
        assert len(group) == 2
        for completion in group:
            tokens = completion.token_ids
            assert len(tokens) == 6 or tokens[-1] in (EOS, END)
            expected = distributions(network, prompt, tokens, **sampling)
            drawn = expected[range(len(tokens)), tokens]
            np.testing.assert_allclose(completion.logprobs, drawn, atol=1e-3)
            kept = expected.isfinite().sum(-1).tolist()
            is_cut = SamplingOptions(**sampling).truncates
            assert completion.kept == (kept if is_cut else [expected.shape[1]] * len(tokens))
            assert completion.weight_version == version


def test_greedy_is_the_models_choice(engine, network):
    for prompt, (completion,) in zip(
        PROMPTS, engine.generate(PROMPTS, temperature=0, max_new_tokens=8), strict=True
    ):
        best = distributions(network, prompt, completion.token_ids).max(-1)
        assert completion.token_ids == best.indices.tolist()
        np.testing.assert_allclose(completion.logprobs, best.values, atol=1e-3)
        assert (len(completion.token_ids), completion.finish_reason) == (8, "length")
        assert completion.text == engine.renderer.decode(completion.token_ids)


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1.5, "top_k": 20},
        {"temperature": 0.5, "top_p": 0.6},
        {"top_p": 0.97, "repetition_penalty": 1.3, "min_new_tokens": 3},  # most tokens are kept
        {"min_p": 0.1},
        {"top_p": 0.95, "presence_penalty": -1, "frequency_penalty": 0.3},
        {"logit_bias": {77: 4, 78: -3}, "top_k": 200},
    ],
    ids=str,
)
def test_logprobs_and_kept_are_of_the_processed_distribution(engine, network, sampling):
    assert_follows(engine, network, **sampling)


def test_top_logprobs(engine, network):
    sampling = {"temperature": 0.7, "top_k": 3}
    [[completion]] = engine.generate(PROMPTS[:1], max_new_tokens=4, top_logprobs=5, **sampling)
    best = distributions(network, PROMPTS[0], completion.token_ids, **sampling).topk(3)
    listed = np.array(completion.top_logprobs)
    assert listed[..., 0].tolist() == best.indices.tolist()
    np.testing.assert_allclose(listed[..., 1], best.values, atol=1e-3)


def test_a_seed_repeats_and_samples_differ(engine):
    def draw(**seed):
        groups = engine.generate(PROMPTS[:1], n=3, max_new_tokens=8, min_new_tokens=8, **seed)
        return [tuple(completion.token_ids) for completion in groups[0]]

    assert draw(seed=1) == draw(seed=1)
    assert len({*draw(seed=1), *draw(seed=2), *draw(), *draw()}) == 12


def test_what_ends_a_completion(engine):
    def finish(prompt=PROMPTS[0], **sampling):
        [[completion]] = engine.generate([prompt], temperature=0, max_new_tokens=5, **sampling)
        return completion

    for token in EOS, END:
        ended = finish(logit_bias={token: 100})
        assert (ended.token_ids, ended.text, ended.finish_reason) == ([token], "", "stop")
    assert finish(logit_bias={END: 100}, min_new_tokens=3).token_ids[3:] == [END]
    assert finish(logit_bias={EOS: 100}, ignore_eos=True).token_ids == [EOS] * 5
    (letter,) = engine.renderer.tokenizer.encode("x", add_special_tokens=False)
    cut = finish(logit_bias={letter: 100}, stop="xx")
    assert (cut.token_ids, cut.text, cut.finish_reason) == ([letter] * 2, "", "stop")
    full = finish([70] * (engine.longest - 2), ignore_eos=True)
    assert (len(full.token_ids), full.finish_reason) == (2, "length")


def test_constraints(engine):
    def texts(**form):
        group = engine.generate([chat("Hi")], n=3, max_new_tokens=40, seed=0, **form)[0]
        assert {completion.finish_reason for completion in group} == {"stop"}
        return [completion.text for completion in group]

    assert all(re.fullmatch(r"[a-c]{3}\d", text) for text in texts(regex="[a-c]{3}[0-9]"))
    assert {*texts(grammar='start: "yes" | "no"')} <= {"yes", "no"}
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    for text in texts(json_schema=schema | {"additionalProperties": False}):
        assert json.loads(text) in ({"a": True}, {"a": False})
        assert text.count(" ") <= 1


def test_a_stream_joins_to_the_whole(engine):
    sampling = {"n": 2, "max_new_tokens": 12, "seed": 3}
    texts, ends = {}, {}
    for delta in engine.stream(PROMPTS, **sampling):
        place = delta.prompt, delta.sample
        texts[place] = texts.get(place, "") + delta.text
        ends[place] = delta.completion
    for prompt, group in enumerate(engine.generate(PROMPTS, **sampling)):
        for sample, whole in enumerate(group):
            assert texts[prompt, sample] == whole.text
            assert ends[prompt, sample].token_ids == whole.token_ids


def test_a_cancelled_sequence_rests_until_it_is_resumed(engine):
    options = SamplingOptions(temperature=0, max_new_tokens=150, ignore_eos=True)
    requests = [Request(prompt, options) for prompt in PROMPTS]
    with engine.session() as session:
        [paused], [other] = session.submit(requests)
        while not paused.logprobs:
            session.step()
        session.cancel([paused])
        length = len(paused.logprobs)
        while session.unfinished:
            session.step()
        assert other.completion
        assert len(paused.logprobs) == length
        session.resume([] if paused.completion else [paused])  # a busy machine may step late
        while session.unfinished:
            session.step()
    assert paused.completion.token_ids == engine.complete(requests[:1])[0][0].token_ids


def test_bad_prompts_are_named(engine, network):
    for prompt, cause in ([], "0 tokens"), ([7] * 512, "512 tokens"), ([VOCABULARY], "token id"):
        with pytest.raises(strop.StropError, match=f"Prompt 1 has.* {cause}"):
            engine.generate([[0], prompt])
    assert_follows(engine, network)


@pytest.mark.parametrize(
    "tuning",
    [
        {"tuner_type": "full"},
        {"lora_rank": 5, "use_rslora": True},
        {"use_dora": True},
        {"additional_target": "norm"},
    ],
    ids=str,
)
def test_an_update_replaces_all_before_it(updated, model, network, tuning):
    assert_follows(updated, network)  # which fills the prefix cache
    for version, options in enumerate([tuning, tuning, {"lora_target": "q_proj"}], 1):
        update, twin = trained(model, version, **options)
        updated.load_weights(update)
        assert_follows(updated, twin, version)
        with pytest.raises(AssertionError):
            assert_follows(updated, network, version)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_half_an_update_is_never_sampled_from(updated, model, network, tuner):
    def breaking(tensors):
        yield from tensors[:5]
        raise ConnectionError

    update, twin = trained(model, 1, tuner_type=tuner)
    tensors = list(update.tensors)
    for broken in breaking(tensors), tensors[:-2]:
        with pytest.raises((ConnectionError, strop.StropError)):
            updated.load_weights(replace(update, tensors=broken))
        try:
            assert_follows(updated, network)
        except strop.StropError as error:
            assert "load_weights" in str(error)
    updated.load_weights(replace(update, tensors=tensors))
    assert_follows(updated, twin, 1)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_sleep(updated, model, tuner):
    update, twin = trained(model, 4, tuner_type=tuner)
    update = replace(update, tensors=list(update.tensors))
    updated.load_weights(update)
    updated.sleep(1)
    with pytest.raises(strop.StropError, match="asleep"):
        updated.generate(PROMPTS)
    updated.wake()
    assert_follows(updated, twin, 4)
    updated.sleep(2)
    updated.wake()
    with pytest.raises(strop.StropError, match="load_weights"):
        updated.generate(PROMPTS)
    updated.load_weights(update)
    assert_follows(updated, twin, 4)
