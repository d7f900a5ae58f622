import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from strop import StropError
from support import (
    BOS,
    SMOLLM,
    TEMPLATE,
    TOOL_USE,
    brief,
    byte_tokenizer,
    chat,
    prepare,
    samples_of,
    shown,
    sums,
    write_rows,
)


@pytest.fixture
def with_template(llama, tmp_path):
    def make(template):
        folder = shutil.copytree(
            llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja")
        )
        byte_tokenizer(template).save_pretrained(folder)
        return folder

    return make


def test_answers_in_a_prompt_have_no_loss(llama):
    turns = chat("a", "b", "c", "d")
    both, last = shown(llama, [{"messages": turns}, {"prompt": turns[:3], "completion": turns[3:]}])
    assert both.count("[") == 2
    assert last == both.replace("[b<|end|>]", "b<|end|>")


def test_system_is_a_default(llama):
    own = [{"role": "system", "content": "own"}, *chat("Q", "A")]
    rows = [{"messages": own[1:]}, {"messages": own}, {"system": "column", "messages": own[1:]}]
    starts = [text.split("<|end|>")[0] for text in shown(llama, rows, system="option")]
    assert starts == [f"<s><|start|>system\n{name}" for name in ("option", "own", "column")]


def test_smollm_ids_are_its_templates():
    turns = chat("What is 2 + 2?", "It is 4.", "Sure?", "Yes. 😀")
    data, renderer, _ = prepare(SMOLLM, [{"messages": turns}])
    (sample,) = data.train[0].samples
    assert sample.token_ids.tolist() == renderer.tokenizer.apply_chat_template(
        turns, return_dict=False
    )
    trained = renderer.decode(sample.token_ids[sample.loss_indices], special=True)
    assert trained == "It is 4.<|im_end|>Yes. 😀<|im_end|>"


def test_an_answer_that_would_merge_with_the_prompts_last_token():
    data, renderer, _ = prepare(SMOLLM, [{"prompt": "Indent", "completion": "\n\n  x = 1"}])
    (sample,) = data.train[0].samples
    start = sample.loss_indices[0]
    assert sample.token_ids[:start].tolist() == renderer.prompt_ids(chat("Indent"))
    assert renderer.decode(sample.token_ids[sample.loss_indices]) == "\n\n  x = 1"


def test_training_and_rollout_share_prompt_ids_with_one_bos(llama):
    (trained,), (prompt,) = (samples_of(llama, sums(1), stage=s) for s in ("sft", "grpo"))
    assert trained.token_ids[: trained.loss_indices[0]].tolist() == prompt.token_ids.tolist()
    assert prompt.token_ids.tolist().count(BOS) == 1


def test_tokens_follow_files_that_change_in_place(with_template, tmp_path):
    model, tokenizer = with_template(TEMPLATE), byte_tokenizer()
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": chat("Q", "Yes")}])

    def answer():
        (sample,) = samples_of(model, path)
        return tokenizer.convert_ids_to_tokens(sample.token_ids[sample.loss_indices].tolist())

    assert answer() == ["Y", "e", "s", "<|end|>"]
    tokenizer.add_tokens(["Yes"])
    tokenizer.save_pretrained(model)
    assert answer() == ["Yes", "<|end|>"]
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("<|end|>", "</s>"))
    assert answer() == ["Yes", "</s>"]
    write_rows(tmp_path / "rows.jsonl", [{"messages": chat("Q", "Yet")}])
    assert answer() == ["Y", "e", "t", "</s>"]


def test_a_template_that_rewrites_earlier_turns(with_template):
    model = with_template(
        TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split(';')[-1]")
    )
    assert brief(model, [{"messages": chat("a", "why;b", "c", "why;d")}]) == [
        "user:a;assistant:[why;b;]",
        "user:a;assistant:b;user:c;assistant:[why;d;]",
    ]


def test_text_that_a_template_drops_is_still_trained(with_template):
    model = with_template(TEMPLATE.replace("m.content", "m.content.split(';')[-1]"))
    assert shown(model, [{"messages": chat("a", "why;b")}])[0].endswith("\n[why;b<|end|>]\n")


def test_a_template_that_opens_the_reasoning_itself(with_template):
    model = with_template(TEMPLATE.replace("{% endif %}", "<think>{% endif %}"))
    (text,) = shown(model, [{"messages": chat("a", "<think>why</think>b")}])
    assert text.endswith("assistant\n<think>[why</think>b<|end|>]\n")
    (text,) = shown(model, [{"messages": chat("a", "b")}])
    assert text.endswith("assistant\n<think>[</think>\n\nb<|end|>]\n")


def test_a_template_without_an_end_of_turn_token_still_teaches_stopping(with_template):
    assert shown(with_template(TEMPLATE.replace("<|end|>", "")), sums(1))[0].endswith("[0\n</s>]")


def test_a_model_without_a_template(with_template):
    assert shown(with_template(None), [{"messages": chat("Q", "A")}]) == [
        "<s>User: Q\n\nAssistant:[ A</s>]\n\n"
    ]


def test_template_variables(with_template):
    model = with_template("{{ mood }}" + TEMPLATE)
    assert shown(model, sums(1), chat_template_kwargs='{"mood": "calm"}')[0].startswith("calm<s>")


def test_a_row_has_its_own_template_variables(with_template):
    model = with_template("{{ mood }}" + TEMPLATE)
    rows = [sums(1)[0] | {"chat_template_kwargs": {"mood": "glad"}}, *sums(1)]
    texts = shown(model, rows, chat_template_kwargs={"mood": "calm"})
    assert [text[:4] for text in texts] == ["glad", "calm"]


def test_which_turns_have_loss(llama):
    row, muted = {"messages": chat(*"abcd")}, {"messages": chat(*"abcd")}
    muted["messages"][1]["loss"] = False
    assert brief(llama, [row]) == ["user:a;assistant:[b;]user:c;assistant:[d;]"]
    last_only = ["user:a;assistant:b;user:c;assistant:[d;]"]
    assert brief(llama, [row], mask_history=True) == brief(llama, [muted]) == last_only
    assert brief(llama, [row, muted], train_on_prompt=True) == [
        "[user:a;assistant:b;user:c;assistant:d;]",
        "[user:a;assistant:]b;[\nuser:c;assistant:d;]",
    ]


def test_a_rewritten_prompt_has_loss_once(with_template):
    model = with_template(
        TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('/')[-1]")
    )
    assert brief(model, [{"messages": chat("a", "why/b", "c", "d")}], train_on_prompt=True) == [
        "[user:a;assistant:why/b;]",
        "user:a;assistant:b;[\nuser:c;assistant:d;]",
    ]


def test_a_greeting_before_the_first_question_is_context(llama):
    rows = [{"messages": [{"role": "assistant", "content": "Hi"}, *chat("a", "b")]}]
    assert brief(llama, rows) == ["assistant:Hi;user:a;assistant:[b;]"]


def test_a_template_from_a_file_a_folder_or_none(llama, with_template, tmp_path):
    template = TEMPLATE.replace("<|start|>", "<|next|>")
    (tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbf" + template.encode())
    expected = ["<s><|next|>user\nQ<|end|>\n<|next|>assistant\n[A<|end|>]\n"]
    rows = [{"prompt": "Q", "completion": "A"}]
    for choice in tmp_path / "mine.jinja", with_template(template):
        assert shown(llama, rows, chat_template=choice) == expected
        assert samples_of(llama, rows, chat_template=choice)[0].token_ids[1] == 260  # a new token
    assert shown(llama, rows, chat_template="none") == ["<s>Q[A</s>]"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "Can't read the chat template"),
        ("chatml", "holds no chat template"),
        ("{% for m in messages %}", "the chat template refuses this"),
        ("{% for m in messages %}{{ m.role }}{% endfor %}", "leaves out the text"),
    ],
)
def test_bad_templates(llama, tmp_path, template, message):
    if template:
        (tmp_path / "mine.jinja").write_text(template)
    with pytest.raises(StropError, match=message):
        shown(llama, sums(1), chat_template=tmp_path / "mine.jinja")


def test_a_template_without_tools_gets_a_format_that_is_saved(tmp_path, capsys):
    plain = {"messages": chat("Q", "A")}
    data, renderer, _ = prepare(SMOLLM, [plain, TOOL_USE, plain])
    assert "no place for tools" in capsys.readouterr().err
    before, (sample,), after = (example.samples for example in data.train)
    assert before[0].token_ids.tolist() == after[0].token_ids.tolist()
    assert renderer.decode(sample.token_ids[sample.loss_indices], special=True) == (
        '<tool_call>\n{"name": "add", "arguments": {"a": 31, "b": 72}}\n</tool_call><|im_end|>'
        "It is 103.<|im_end|>"
    )
    renderer.save(tmp_path)
    saved = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = saved.apply_chat_template(TOOL_USE["messages"], TOOL_USE["tools"], return_dict=False)
    assert ids == sample.token_ids.tolist()
    assert "Adds numbers" in saved.decode(ids)


def test_the_template_is_left_alone_if_no_row_has_tools():
    assert "tool" not in prepare(SMOLLM, sums(1))[1].tokenizer.chat_template


def test_no_message_is_dropped_by_a_template_that_lacks_its_role(with_template):
    known = TEMPLATE.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    model = with_template(known)
    for role in ("system", "developer"):
        rows = [{"messages": [{"role": role, "content": "Rule"}, *chat("Q", "A")]}]
        assert brief(model, rows) == ["user:Rule\n\nQ;assistant:[A;]"]
    late = [*chat("a", "b"), {"role": "system", "content": "Rule"}, *chat("c", "d")]
    with pytest.raises(StropError, match="no place for a system message after the first"):
        shown(model, [{"messages": late}])


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_gets_no_stray_spaces(with_template, scheme):
    pieces = ["<s>", "</s>", "\u2581", "\n", ":", "a", "b", "\u2581a", ":a"]
    merges = [("\u2581", "a"), (":", "a")]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    template = (
        "{% for m in messages %}{{ m.content }}{{ ':' if loop.index % 2 else '</s>' }}{% endfor %}"
    )
    model = with_template(None)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(model)
    (whole,) = samples_of(model, [{"messages": chat("a", "b", "a", "b")}])
    expected = tokenizer.apply_chat_template(chat("a", "b", "a", "b"), return_dict=False)
    assert whole.token_ids.tolist() == expected
    (straddling,) = samples_of(model, [{"messages": chat("b", "ab")}])
    trained = straddling.token_ids[straddling.loss_indices].tolist()
    assert tokenizer.convert_ids_to_tokens(trained) == ["a", "b", "</s>"]
