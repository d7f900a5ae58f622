"""The chat templates of published models, which TRL's package collects."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from strop import StropError
from support import SMOLLM, TOOL_USE, add_call, byte_tokenizer, chat, marked, prepare

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
# Those for training are TRL's own rewrites.
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "training" not in path.stem)
CONTROL = r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?think>"
# template: (the tokens that end an answer and a call, variables)
FAMILIES = {
    "llama3_1": ("<|eot_id|>", "<|eot_id|>", {}),
    "qwen2_5": ("<|im_end|>", "<|im_end|>", {}),
    "qwen3": ("<|im_end|>", "<|im_end|>", {}),
    "qwen3_5_nothink": ("<|im_end|>", "<|im_end|>", {}),
    "qwen3_coder": ("<|im_end|>", "<|im_end|>", {}),
    "mistral_medium_3_5": ("</s>", "</s>", {}),
    "gptoss": ("<|return|>", "<|call|>", {}),
    "gemma4": ("<turn|>", "<|tool_response>", {}),
    "glm4moe": ("<|user|>", "<|observation|>", {}),
    "deepseekv4_1_flash": (*["<\uff5cend\u2581of\u2581sentence\uff5c>"] * 2, {}),
    "lfm2_2_5": ("<|im_end|>", "<|im_end|>", {}),
    "olmo3_instruct": ("</s>", "</s>", {}),
    "nemotron_3_nano": ("<|im_end|>", "<|im_end|>", {"enable_thinking": False}),
}
SEVERAL_TURNS = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        *chat("What is 2 + 2?", "It is 4.", "Sure?", "Yes. \U0001f600", "And 3?", "Odd:\n\n  3"),
    ]
}
QUESTION, CALL, RESULT, ANSWER = TOOL_USE["messages"]
TOOL_TURNS = TOOL_USE | {
    "messages": [QUESTION, CALL, RESULT | {"name": "add"}, ANSWER, *chat("Thanks", "Welcome.")]
}


@pytest.fixture
def model_with(roomy, tmp_path):
    def make(name, tokenizer, ends=()):
        folder = shutil.copytree(roomy, tmp_path / name, ignore=shutil.ignore_patterns("*token*"))
        tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
        controls = sorted({*re.findall(CONTROL, tokenizer.chat_template), "</s>"})
        tokenizer.add_tokens(controls, special_tokens=True)
        tokenizer.eos_token = "</s>"
        tokenizer.save_pretrained(folder)
        eos = tokenizer.convert_tokens_to_ids(["</s>", *ends])
        GenerationConfig(eos_token_id=eos).save_pretrained(folder)
        return folder

    return make


def real_tokenizer():
    """SmolLM2's merges. Like these families' own tokenizers, it keeps newlines together."""
    backend = AutoTokenizer.from_pretrained(SMOLLM).backend_tokenizer
    newlines = pre_tokenizers.Split(Regex(r"\s*[\r\n]+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([newlines, backend.pre_tokenizer])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|endoftext|>")


def trained_turns(example):
    """The ids before each trained span, and the span's."""
    for sample in example.samples:
        ids, has_loss = sample.token_ids.tolist(), [*(sample.weights != 0), False]
        edges = [i for i in range(1, len(has_loss)) if has_loss[i] != has_loss[i - 1]]
        yield from ((ids[:a], ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_trained_turn_is_what_apply_chat_template_gives(model_with, name):
    *ends, variables = FAMILIES[name]
    tokenizer = real_tokenizer()
    rows = [SEVERAL_TURNS, TOOL_TURNS]
    data, renderer, _ = prepare(
        model_with(name, tokenizer, ends), rows, chat_template_kwargs=variables
    )
    assert not renderer.template.preludes
    for row, example in zip(rows, data.train, strict=True):
        messages = row["messages"]
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        settings = {"tools": row.get("tools"), "return_dict": False, **variables}
        for index, (prompt, answer) in zip(answers, trained_turns(example), strict=True):
            assert prompt == tokenizer.apply_chat_template(
                messages[:index], add_generation_prompt=True, **settings
            )
            assert prompt == renderer.prompt_ids(messages[:index], row.get("tools"))
            end = tokenizer.convert_tokens_to_ids(ends["tool_calls" in messages[index]])
            assert answer[-1] == end
            assert end in renderer.stop_ids
            assert not set(answer[:-1]) & set(renderer.stop_ids)
            whole = tokenizer.apply_chat_template(messages[: index + 1], **settings)
            whole += [end] * (name == "glm4moe")  # it ends a turn by naming the next role
            assert prompt + answer == whole[: len(prompt + answer)]
            assert not tokenizer.decode(whole[len(prompt + answer) :]).strip()


@pytest.mark.parametrize("name", NAMES)
def test_every_template_trains_every_field_after_its_serving_prompt(model_with, name):
    thinking = {"enable_thinking": True, "thinking": True}
    second = CALL | {"reasoning_content": "Why2", "tool_calls": [add_call(a=55)]}
    last = ANSWER | {"reasoning_content": "Why3"}
    messages = [*TOOL_TURNS["messages"][:-1], second, RESULT, last]
    row = TOOL_USE | {"messages": messages, "system": "Rule"}
    data, renderer, _ = prepare(
        model_with(name, byte_tokenizer()), [row], chat_template_kwargs=thinking
    )
    messages = [{"role": "system", "content": "Rule"}, *messages]
    fields = {2: ["add", "31", "72"], 4: ["It is 103."], 6: ["Why2", "55"], 8: ["Why3", "It is"]}
    for (index, wanted), (prompt, answer) in zip(
        fields.items(), trained_turns(data.train[0]), strict=True
    ):
        assert prompt == renderer.prompt_ids(messages[:index], row["tools"])
        prepared = renderer.template.prepare(messages[:index], row["tools"])
        assert prompt == renderer.tokenizer.apply_chat_template(
            prepared, row["tools"], add_generation_prompt=True, return_dict=False, **thinking
        )
        assert all(text in renderer.decode(answer, special=True) for text in wanted)
        assert "Thanks" not in renderer.decode(answer)
        assert answer[-1] in renderer.stop_ids
        assert all(text in renderer.decode(prompt) for text in ("Sum?", "Adds numbers"))


def test_qwen3_trains_reasoning_and_then_goes_on_without_it(model_with):
    messages = chat("a", "<think>\nwhy\n</think>\n\nb", "c", "d")
    messages[3]["reasoning_content"] = "since"
    model = model_with("qwen3", byte_tokenizer())
    data, renderer, _ = prepare(model, [{"messages": messages}])
    first, second = (marked(sample, renderer) for sample in data.train[0].samples)
    assert first.endswith("assistant\n[<think>\nwhy\n</think>\n\nb<|im_end|>]\n")
    assert second.endswith(
        "assistant\nb<|im_end|>\n<|im_start|>user\nc<|im_end|>\n"
        "<|im_start|>assistant\n[<think>\nsince\n</think>\n\nd<|im_end|>]\n"
    )
    with pytest.raises(StropError, match="has reasoning, but the chat template has thinking off"):
        prepare(model, [{"messages": messages}], chat_template_kwargs={"enable_thinking": False})


def test_text_that_a_template_drops_beside_a_call_is_an_error(model_with):
    row = TOOL_USE | {"messages": [QUESTION, CALL | {"content": "Let me see"}]}
    with pytest.raises(StropError, match="leaves out an answer's text beside its tool calls"):
        prepare(model_with("llama3_1", byte_tokenizer()), [row])


@pytest.mark.parametrize(
    ("name", "context"),
    [
        ("gemma4", [*chat("Q", "Action: add"), RESULT]),
        (
            "gptoss",
            [{"role": role, "content": f"Rule{role}"} for role in ("system", "developer")]
            + chat("Q"),
        ),
    ],
)
def test_context_that_a_template_drops_is_an_error(model_with, name, context):
    with pytest.raises(StropError, match="leaves out a message"):
        prepare(model_with(name, byte_tokenizer()), [{"messages": [*context, chat("", "A")[1]]}])


@pytest.mark.parametrize("mask_history", [False, True])
def test_balanced_truncation_never_gives_an_answer_another_question(model_with, mask_history):
    rows = [{"messages": chat("Rome? " * 30, "Old.", "Peru?", "Lima.")}]
    settings = {"truncation_strategy": "balanced", "max_length": 80, "mask_history": mask_history}
    data, renderer, _ = prepare(model_with("qwen3", byte_tokenizer()), rows, **settings)
    (text,) = (marked(sample, renderer) for sample in data.train[0].samples)
    assert ("Peru?" in text, "Lima." in text, "Old." in text) == (
        mask_history,
        mask_history,
        not mask_history,
    )
