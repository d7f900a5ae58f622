import json
import shutil

import numpy as np
import pytest

from strop import StropError
from strop.data.conversation import read_conversations
from strop.data.dataset import encode
from strop.data.renderer import Renderer
from strop.options import DataOptions
from strop.runs.source import locate
from support import BOS, SMOLLM, TEMPLATE, byte_tokenizer, chat, sums, write_rows


def prepare(model, rows, **settings):
    options = DataOptions(model=model, dataset=rows, **settings)
    renderer = Renderer(locate(options.model), options)
    return encode(read_conversations(options.dataset, options.stage), renderer, options), renderer


def shown(model, rows, **settings):
    """Each sample as text, with its loss tokens in brackets."""
    dataset, renderer = prepare(model, rows, **settings)
    return [
        "".join(
            f"[{text}]" if weight else text
            for text, weight in zip(
                (renderer.decode([t], True) for t in s.token_ids), s.weights, strict=True
            )
        ).replace("][", "")
        for example in dataset.examples
        for s in example.samples
    ]


@pytest.fixture
def with_template(llama, tmp_path):
    def make(template):
        folder = shutil.copytree(
            llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja")
        )
        byte_tokenizer(template).save_pretrained(folder)
        return folder

    return make


def test_every_layout_gives_the_same_sample(llama):
    question, answer = chat("Q", "7")
    rows = [
        {"messages": [question, answer]},
        {"prompt": [question], "completion": [answer]},
        {"prompt": "Q", "completion": "7"},
        {"messages": [question], "completion": np.int64(7)},
        {"question": "Q", "answer": 7, "messages": None, "id": 3},
    ]
    assert (
        shown(llama, rows) == ["<s><|start|>user\nQ<|end|>\n<|start|>assistant\n[7<|end|>]\n"] * 5
    )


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
    dataset, renderer = prepare(SMOLLM, [{"messages": turns}])
    (sample,) = dataset.examples[0].samples
    assert sample.token_ids.tolist() == renderer.tokenizer.apply_chat_template(
        turns, return_dict=False
    )
    trained = renderer.decode(sample.token_ids[sample.loss_indices], special=True)
    assert trained == "It is 4.<|im_end|>Yes. 😀<|im_end|>"


def test_an_answer_that_would_merge_with_the_prompts_last_token():
    dataset, renderer = prepare(SMOLLM, [{"prompt": "Indent", "completion": "\n\n  x = 1"}])
    (sample,) = dataset.examples[0].samples
    start = sample.loss_indices[0]
    assert sample.token_ids[:start].tolist() == renderer.prompt_ids(chat("Indent"))
    assert renderer.decode(sample.token_ids[sample.loss_indices]) == "\n\n  x = 1"


def test_training_and_rollout_share_prompt_ids_with_one_bos(llama):
    (trained,), (prompt,) = (
        prepare(llama, sums(1), stage=s)[0].examples[0].samples for s in ("sft", "grpo")
    )
    assert trained.token_ids[: trained.loss_indices[0]].tolist() == prompt.token_ids.tolist()
    assert prompt.token_ids.tolist().count(BOS) == 1


def test_a_template_that_rewrites_earlier_turns(with_template):
    model = with_template(
        TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split(';')[-1]")
    )
    first, second = shown(model, [{"messages": chat("a", "why;b", "c", "why;d")}])
    assert first.endswith("assistant\n[why;b<|end|>]\n")
    assert second.endswith(
        "assistant\nb<|end|>\n<|start|>user\nc<|end|>\n<|start|>assistant\n[why;d<|end|>]\n"
    )


def test_text_that_a_template_drops_is_still_trained(with_template):
    model = with_template(TEMPLATE.replace("m.content", "m.content.split(';')[-1]"))
    assert shown(model, [{"messages": chat("a", "why;b")}])[0].endswith("\n[why;b<|end|>]\n")


def test_a_template_that_opens_the_reasoning_itself(with_template):
    model = with_template(TEMPLATE.replace("{% endif %}", "<think>{% endif %}"))
    (text,) = shown(model, [{"messages": chat("a", "<think>why</think>b")}])
    assert text.endswith("assistant\n<think>[why</think>b<|end|>]\n")
    with pytest.raises(StropError, match="row 0: the chat template opens <think>"):
        shown(model, [{"messages": chat("a", "b")}])


def test_columns_that_are_not_trained_on_are_named(llama, capsys):
    shown(llama, [{"question": "Q", "context": "C", "answer": "A"}])
    assert "not trained on: context" in capsys.readouterr().err


def test_a_template_without_an_end_of_turn_token_still_teaches_stopping(with_template):
    assert shown(with_template(TEMPLATE.replace("<|end|>", "")), sums(1))[0].endswith("[0\n</s>]")


def test_a_model_without_a_template(with_template):
    assert shown(with_template(None), [{"messages": chat("Q", "A")}]) == [
        "<s>User: Q\n\nAssistant:[ A</s>]\n\n"
    ]


def test_template_variables(with_template):
    model = with_template("{{ mood }}" + TEMPLATE)
    assert shown(model, sums(1), chat_template_kwargs='{"mood": "calm"}')[0].startswith("calm<s>")


def test_long_rows_are_dropped_and_reported(llama, tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [*sums(2), {"question": "q" * 600, "answer": "a"}])
    dataset, _ = prepare(llama, path)
    assert (len(dataset.examples), [row["row"] for row in dataset.dropped]) == (2, [2])
    assert (
        f"Dropped 1 of 3 rows for having over 512 tokens: {path}, line 3" in capsys.readouterr().err
    )
    with pytest.raises(StropError, match="No rows are left"):
        prepare(llama, path, max_length=5)


def test_files_as_people_save_them(llama, tmp_path):
    rows = [{"question": "Caf\u00e9\u2028?", "answer": "007"}, *sums(1)]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    path = tmp_path / "rows.jsonl"
    path.write_bytes(f"\ufeff{lines[0]}  \r\n\r\n{lines[1]}".encode())
    assert shown(llama, path) == shown(llama, rows)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "a", "answer": "b",}', "at column 3"),
        ("[1]", "found a list"),
        ("[" * 100_000, "deeply nested"),
        ('{"text": "a"}', "but found 'text'"),
        ('{"question": null, "answer": "b"}', "'question' is null"),
        ('{"question": "a"}', "nothing to train on"),
        ('{"question": "a", "answer": null}', "nothing to train on"),
        ('{"question": "a", "answer": " "}', "'answer' is empty"),
        ('{"question": "a", "answer": NaN}', "should be text"),
        ('{"question": "a", "answer": {"b": 1}}', "should be text"),
        ('{"question": "\\ud83d", "answer": "b"}', "lone surrogate"),
        ('{"question": "a", "answer": "b", "images": ["x.png"]}', "'images' is not supported"),
        ('{"messages": "a"}', "list of messages"),
        ('{"messages": [{"role": "asistant", "content": "a"}]}', "Did you mean 'assistant'"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "no prompt"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "'tool_calls'"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 0}]}', "'weight'"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_row_is_named_with_its_file_and_line(tmp_path, line, message):
    path = tmp_path / "rows.jsonl"
    path.write_text(f"{json.dumps(sums(1)[0])}\n\n{line}\n")
    with pytest.raises(StropError, match=f"rows.jsonl, line 3: .*{message}"):
        read_conversations([str(path)], "sft")


@pytest.mark.parametrize(
    ("content", "message"), [(b"\n", "no rows"), ("{}".encode("utf-16"), "not UTF-8")]
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(StropError, match=message):
        read_conversations([str(tmp_path / "rows.jsonl")], "sft")
