"""Constrained output and beams, and that a sequence which fails ends alone."""

import json
import re

import jsonschema
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import strop
from strop.engine import Request
from strop.options import SamplingOptions
from support import END, EOS, VOCABULARY, byte_tokenizer, write_tiny_model

PROMPT = list(range(20, 50))
TOOL_CALL, OTHER = VOCABULARY, VOCABULARY + 1
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "ages": {"type": "array", "items": {"$ref": "#/$defs/age"}, "minItems": 2, "maxItems": 3},
    },
    "required": ["name", "ages"],
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer", "minimum": 1, "maximum": 99}},
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its head has more rows than its tokenizer has tokens, and two of those are special."""
    folder = write_tiny_model(tmp_path_factory.mktemp("wide"), "llama", vocab_size=400)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "<other>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["builtin", "transformers"])
def engine(wide, request):
    return strop.load(wide, dtype="float32", infer_backend=request.param)


def sample(engine, **settings):
    return engine.generate([PROMPT], **{"n": 8, "seed": 0, "max_new_tokens": 99} | settings)[0]


def finish(engine, *requests):
    with engine.session() as session:
        groups = session.submit([Request(ids, SamplingOptions(**one)) for ids, one in requests])
        while session.unfinished:
            session.step()
    return [group[0].completion for group in groups]


def test_json_fits_its_schema_even_if_the_model_loves_whitespace(engine):
    spaces = dict.fromkeys(engine.renderer.text_ids(" \n\t")[1:], 50)
    loose = SCHEMA | {"x-guidance": {"whitespace_flexible": True, "whitespace_pattern": " +"}}
    group = sample(engine, json_schema=SCHEMA) + sample(
        engine, json_schema=loose, logit_bias=spaces
    )
    for completion in group:
        jsonschema.validate(json.loads(completion.text), SCHEMA)
        assert completion.finish_reason == "stop"
        assert max(completion.token_ids) < VOCABULARY
    assert {completion.token_ids[-1] for completion in group} == {EOS, END}


def test_logprobs_are_those_of_the_allowed_tokens(engine, wide):
    allowed = engine.renderer.text_ids("abc")[1:]
    logits = AutoModelForCausalLM.from_pretrained(wide)(torch.tensor([PROMPT])).logits[0, -1]
    expected = dict(zip(allowed, logits[allowed].log_softmax(0).tolist(), strict=True))
    for completion in sample(engine, regex="[abc]", top_logprobs=5):
        assert dict(completion.top_logprobs[0]) == pytest.approx(expected, abs=1e-4)
        assert completion.logprobs[0] == pytest.approx(expected[completion.token_ids[0]], abs=1e-4)


def test_minimum_length_holds_as_far_as_the_grammar_goes(engine):
    eager = {"logit_bias": {EOS: 50}, "min_new_tokens": 5}
    assert all(re.fullmatch("[0-9]{5}", c.text) for c in sample(engine, regex="[0-9]+", **eager))
    group = sample(engine, regex="[0-9]{1,3}", **eager)
    assert {(len(c.text), c.finish_reason) for c in group} == {(3, "stop")}


def test_special_tokens_in_a_grammar(engine):
    (named,) = sample(engine, n=1, grammar='start: <tool_call> "é" <other> "!"')
    assert (named.text, named.token_ids[0]) == ("<tool_call>é!", TOOL_CALL)
    assert OTHER in named.token_ids
    (spelled,) = sample(engine, n=1, grammar='start: "<tool_call>" "<other>"')
    assert (spelled.text, spelled.finish_reason) == ("<tool_call><other>", "stop")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": {"type": "thing"}}, "json_schema can't be used: Invalid type"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"const": {1, 2}}}, "json_schema can't be used"),
        ({"regex": "("}, "regex can't be used"),
        ({"regex": "\ud800"}, "regex"),
        ({"grammar": "start: <absent>"}, "unknown special token"),
        ({"grammar": ""}, "grammar can't be used"),
        ({"regex": "a", "grammar": 'start: "a"'}, "regex and grammar can't be used together"),
        ({"regex": "a", "ignore_eos": True}, "regex and ignore_eos"),
        ({"logit_bias": {999: 1}}, "token id 999"),
        ({"num_beams": 2}, "n is above num_beams"),
        ({"num_beams": 8, "top_k": 3}, "top_k can't be used with num_beams"),
    ],
)
def test_bad_keywords_are_named(engine, settings, cause):
    with pytest.raises(strop.StropError, match=cause):
        sample(engine, **settings)


def test_a_reference_never_leaves_its_schema(engine, tmp_path):
    (path := tmp_path / "other.json").write_text('{"type": "null"}')
    for schema in (
        {"$ref": path.as_uri()},
        {"$id": f"{tmp_path.as_uri()}/main.json", "$ref": path.name},
    ):
        for settings in {"json_schema": schema}, {"grammar": f"start: %json {json.dumps(schema)}"}:
            with pytest.raises(strop.StropError, match="can't be used"):
                sample(engine, **settings)


def test_a_grammar_that_fails_later_ends_only_its_sequence(engine):
    plain = PROMPT, {"seed": 0, "max_new_tokens": 12, "ignore_eos": True}
    # After "go", the parser would have to follow more rules at once than its limit.
    rules = "".join(f'r{i}: "x" "{i}"\n' for i in range(2500))
    grammar = f"start: /[gh]/ /[op]/ ({' | '.join(f'r{i}' for i in range(2500))})\n{rules}"
    failed, other = finish(engine, (PROMPT, {"grammar": grammar}), plain)
    assert failed.finish_reason == "error"
    assert "grammar could not be followed" in failed.error
    assert re.fullmatch("[gh][op]?", failed.text)
    assert other.token_ids == finish(engine, plain)[0].token_ids
    assert engine.cache_use()[0] == 0


@pytest.mark.parametrize("backend", ["builtin", "transformers"])
def test_a_row_that_is_not_finite_ends_only_its_sequence(tiny, backend):
    engine = strop.load(tiny("qwen3"), dtype="float32", infer_backend=backend, kv_cache_tokens=256)
    settings = {"seed": 0, "max_new_tokens": 9, "logit_bias": {9: -100}}
    healthy = [(PROMPT[:length], settings) for length in (30, 3, 18)]
    expected = [completion.token_ids for completion in finish(engine, *healthy)]
    engine.model.network.get_input_embeddings().weight[9] = torch.nan
    for temperature in 0, 1, 0, 1, 1:  # its pages go to the others later
        broken = [9] * 30, settings | {"temperature": temperature, "n": 2, "top_logprobs": 2}
        failed, *others = finish(engine, broken, *healthy)
        assert (failed.finish_reason, failed.token_ids) == ("error", [])
        assert "not finite" in failed.error
        assert [completion.token_ids for completion in others] == expected
    for call in engine.generate, engine.stream:
        with pytest.raises(strop.StropError, match="not finite"):
            list(call([[9]], max_new_tokens=2))


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_beams_equal_transformers(tmp_path, family):
    stop_ids = [EOS, END, *range(100, 125)]  # so many that some beams end early
    folder = write_tiny_model(tmp_path, family, eos=stop_ids)
    engine = strop.load(folder, dtype="float32")
    network = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    settings = {"num_beams": 4, "max_new_tokens": 8, "min_new_tokens": 2, "repetition_penalty": 1.2}
    prompts = [PROMPT, PROMPT[:7]]
    for prompt, group in zip(prompts, engine.generate(prompts, n=3, **settings), strict=True):
        beams = network.generate(torch.tensor([prompt]), num_return_sequences=3, **settings)
        for completion, beam in zip(group, beams, strict=True):
            end = len(prompt) + len(completion.token_ids)
            assert prompt + completion.token_ids == beam[:end].tolist()
            assert set(beam[end:].tolist()) <= {EOS}
            logprobs = network(beam[None, : end - 1]).logits[0, len(prompt) - 1 :].log_softmax(-1)
            expected = logprobs.gather(1, beam[len(prompt) : end, None])[:, 0]
            np.testing.assert_allclose(completion.logprobs, expected.detach(), atol=1e-4)


@pytest.mark.parametrize("family", ["lfm2", "phi3"])
def test_a_transformers_step_is_one_token(tiny, family):
    """Sequences join, leave and are cancelled. Phi-3's RoPE changes on the way."""
    engine = strop.load(tiny(family), dtype="float32")
    network = AutoModelForCausalLM.from_pretrained(tiny(family))

    def request(start, length, new):
        options = SamplingOptions(max_new_tokens=new, ignore_eos=True, seed=0)
        return Request(list(range(start, start + length)), options)

    with engine.session() as session:
        first = session.submit([request(10, 25, 3), request(50, 25, 99), request(90, 25, 12)])
        session.step()
        assert [len(group[0].logprobs) for group in first] == [1, 1, 1]
        (late,) = session.submit([request(130, 4, 6)])
        session.step()
        session.cancel(first[1])
        while session.unfinished:
            session.step()
    assert [len(group[0].logprobs) for group in (*first, late)] == [3, 2, 12, 6]
    for (sequence,) in (*first, late):
        ids, places = sequence.token_ids, range(sequence.prompt_length, len(sequence.token_ids))
        logits = [network(torch.tensor([ids[:i]])).logits[0, -1] for i in places]
        expected = [
            row.log_softmax(0)[ids[i]].item() for i, row in zip(places, logits, strict=True)
        ]
        np.testing.assert_allclose(sequence.logprobs, expected, atol=1e-4)


def test_a_long_chain_of_references_does_not_end_the_process(llama):
    def chain(links, wrap):
        defs = {f"d{i}": wrap({"$ref": f"#/$defs/d{i + 1}"}) for i in range(links)}
        return {"$defs": defs | {f"d{links}": {"type": "null"}}, "$ref": "#/$defs/d0"}

    engine = strop.load(llama)
    schema = chain(2000, lambda inner: {"type": "array", "items": inner})
    assert engine.generate(["a"], json_schema=schema, max_new_tokens=3)[0][0].text.startswith("[")
    for schema in chain(9000, dict), {"$ref": "#"}:
        with pytest.raises(strop.StropError, match="can't be used"):
            engine.generate(["a"], json_schema=schema)
