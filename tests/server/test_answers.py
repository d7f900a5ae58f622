"""Reading answers, in the forms of published models' templates, and forcing those forms."""

import re
import shutil
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strop.data.renderer import Renderer
from strop.data.templates.calls import CALL_TAGS, HERMES, THINK, read_answer
from strop.engine.grammar import Constraint
from strop.options import EngineOptions, SamplingOptions
from strop.runs.source import locate
from strop.server.answers import AnswerReader, Calling
from strop.server.dialect import Dialect
from strop.server.grammar import AnswerGrammar
from support import EOS, add_call, byte_tokenizer, chat

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TYPES = {"a": {"type": "integer", "description": "A"}, "b": {"type": "string", "description": "B"}}
ADD = {"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": TYPES}}
TOOLS = [{"type": "function", "function": ADD}]
CALL = '{"name": "add", "arguments": {"a": 1}}'
CONTROL = r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_\w+)>'


def read(pieces, thinking=False, calling=None, thought=THINK):
    reader, joined = AnswerReader(thought, thinking, calling), {}
    for number, piece in enumerate(pieces, start=1):
        for name, new in reader.read(piece, final=number == len(pieces)).items():
            joined[name] = joined[name] + new if name in joined else new
    if "tool_calls" in joined:
        joined["tool_calls"] = [call["function"]["arguments"] for call in joined["tool_calls"]]
    return joined


@settings(max_examples=300)
@given(st.data(), st.sampled_from([None, *CALL_TAGS]), st.booleans(), st.booleans())
def test_where_the_text_is_cut_changes_nothing(data, tags, thinking, parallel):
    opening, closing, _ = tags or HERMES
    words = [*THINK, opening, closing, CALL, opening + CALL + closing, "<", "</", " ", "\n", "好"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=9)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    calling = tags and Calling(tags, TOOLS, parallel)
    whole = read([text], thinking, calling)
    assert read([*text, ""], thinking, calling) == whole
    assert read([text[a:b] for a, b in pairwise([0, *cuts, None])], thinking, calling) == whole


@pytest.mark.parametrize(
    "text",
    [
        " a \n b <tool_ \n",
        "a <think>b</think>",
        "<thin",
        "a <tool_call>{oops</tool_call> b",
        "<tool_call></tool_call>",
        "<tool_call>add(__import__('os'))</tool_call>",
        '<tool_call>{"name": "add", "arguments": {"a"',
        CALL,
    ],
)
def test_what_is_no_call_stays_as_it_was_written(text):
    assert read(text, calling=Calling(HERMES, TOOLS, True)) == {"content": text}


def test_a_call_that_is_only_thought_of_is_none():
    thought = f"<tool_call>{CALL}</tool_call>"
    found = read(f"<think>{thought}</think> No", calling=Calling(HERMES, TOOLS, True))
    assert found == {"reasoning_content": thought, "content": "No"}


def test_json_without_tags_is_a_call_only_of_a_listed_tool():
    calling, person = Calling(CALL_TAGS[-1], TOOLS, True), '{"name": "Ada"}'
    assert read(person, calling=calling) == {"content": person}
    assert read(CALL, calling=calling) == {"tool_calls": [{"a": 1}]}


def dialect_of(name, roomy, folder, special=True):
    shutil.copytree(roomy, folder, ignore=shutil.ignore_patterns("*token*"), dirs_exist_ok=True)
    tokenizer = byte_tokenizer((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"))
    controls = sorted({*re.findall(CONTROL, tokenizer.chat_template)})
    if special is not None:
        tokenizer.add_tokens(controls, special_tokens=special)
    if "<|observation|>" in controls:  # GLM ends a call with the next role, an EOS token of its own
        tokenizer.eos_token = "<|observation|>"
    tokenizer.save_pretrained(folder)
    options = EngineOptions(model=str(folder))
    renderer = Renderer(locate(options), options)
    return renderer, Dialect(renderer)


def written(renderer, text):
    ids = renderer.pieces.encode([text])[0]
    return renderer.decode([token for token in ids if token not in renderer.stop_ids]).strip()


@pytest.mark.parametrize(
    ("name", "reasons"),
    [
        ("smollm2", False),
        ("qwen3", True),
        ("qwen3_5_think", True),
        ("glm4_7", True),
        ("llama3_2", False),
        ("mistral_7b_v0_3", False),
        ("mistral_medium_3_5", True),
        ("gemma4", True),
        ("lfm2_2_5", True),
        ("olmo3_instruct", False),
    ],
)
def test_a_templates_own_answer_is_read_back(name, reasons, roomy, tmp_path):
    renderer, dialect = dialect_of(name, roomy, tmp_path)
    values = [{"a": 1, "b": "007 好"}, {"b": "7"}][: 1 if name == "llama3_2" else 2]
    answer = {"role": "assistant", "content": "", "tool_calls": [add_call(**v) for v in values]}
    thought = {"reasoning_content": "Hm."} if reasons else {}
    messages = renderer.template.prepare([*chat("Sum?"), answer | thought], TOOLS)
    prompt, text = renderer.template.turn(messages, tools=TOOLS, enable_thinking=True)
    thinking = dialect.thought_is_open(renderer.pieces.encode([prompt])[0].tolist())
    calling = Calling(dialect.call_tags, TOOLS, True)
    found = read(written(renderer, text), thinking, calling, dialect.thought)
    assert found == thought | {"tool_calls": values}
    whole = read_answer(written(renderer, text), TOOLS)  # as RL and batch inference read it
    assert [call["function"]["arguments"] for call in whole["tool_calls"]] == values


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_coder_v2", "glm4_7", "gemma4"])
def test_arguments_keep_their_types(name, roomy, tmp_path):
    renderer, _ = dialect_of(name, roomy, tmp_path)
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    values_and_types = {
        "off": (False, {"type": "boolean"}),
        "flags": ([True], {"type": "array", "items": {"type": "boolean"}}),
        "none": (None, optional),
        "zip": ("94107", optional),
        "version": ("1.10", {"type": ["string", "null"]}),
        "level": ("1", {"enum": ["1", "2"]}),
    }
    values = {key: value for key, (value, _) in values_and_types.items()}
    types = {key: kind for key, (_, kind) in values_and_types.items()}
    tools = [
        {
            "type": "function",
            "function": ADD | {"parameters": {"type": "object", "properties": types}},
        }
    ]
    answer = {"role": "assistant", "content": "", "tool_calls": [add_call(**values)]}
    messages = renderer.template.prepare([*chat("Sum?"), answer], TOOLS)
    text = written(renderer, renderer.template.turn(messages, tools=TOOLS)[1])
    assert read_answer(text, tools)["tool_calls"] == [add_call(**values)]


def test_a_form_that_can_not_be_read_is_noticed(roomy, tmp_path):
    assert dialect_of("deepseekv3_v5", roomy, tmp_path)[1].call_tags is None


@pytest.mark.parametrize("special", [True, False, None])
def test_grammars_take_tags_as_special_tokens_added_tokens_or_text(special, roomy, tmp_path):
    renderer, dialect = dialect_of("qwen3", roomy, tmp_path, special)
    call, calling = f"<tool_call>\n{CALL}\n</tool_call>", Calling(HERMES, TOOLS, True)

    def takes(text, prompt="a", schema=None, calling=calling, forced=True):
        lark = AnswerGrammar(dialect, renderer.text_ids(prompt)).lark(schema, calling, forced)
        constraint = Constraint(renderer, SamplingOptions(grammar=lark))
        ids = [*renderer.pieces.encode([text])[0], EOS]
        size = len(renderer.tokenizer)
        return all(constraint.allowed(size)[t] and (t == EOS or constraint.consume(t)) for t in ids)

    wrong = call.replace("1", '"1"')
    assert takes(call) and takes(f"{call}\n{call}") and takes(f"<think>\n<a</think>\n\n{call}")
    assert not takes(wrong) and not takes("Hi") and not takes(f"<think>a</think>b{call}")
    assert not takes(f"{call}\n{call}", calling=calling._replace(parallel=False))
    assert takes(f"a\n</think>\n\n{call}", "<think>\n") and not takes(call, "<think>\n")
    assert not takes(f"<think>a</think>{call}", "<think></think>\n\n")
    for text in "Hi <b>", f"Hi\n{call}", call, f"<think>a</think>\n\nHi\n{call}":
        assert takes(text, forced=False), text
    assert not takes(wrong, forced=False) and not takes(f"Hi\n{wrong}", forced=False)
    either = {"schema": {"type": "array"}, "forced": False}
    assert takes("[1]", **either) and takes(call, **either) and not takes("Hi", **either)
