import json

import numpy as np
import pytest

from strop import StropError
from support import ADD, TOOL_USE, add_call, brief, chat, prepare, samples_of, sums, write_rows

SYSTEM = {"role": "system", "content": "S"}
TURNS = [SYSTEM, *chat("a", "b", "c", "d")]


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names.get(m["role"], m["role"]), "value": m["content"]} for m in messages]


def parts(messages):
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Q\nx", "7")},
        {"messages": json.dumps(chat("Q\nx", "7"))},
        {"messages": chat("Q\nx"), "completion": np.int64(7)},
        {"messages": chat("Q\nx", "7"), "prompt": "Q", "text": "Q 7", "label": 0},
        {"prompt": chat("Q\nx"), "completion": chat("", "7")[1:]},
        {"prompt": "Q\nx", "completion": "7", "answer": "seven"},
        {"question": "Q\nx", "answer": 7, "messages": None, "history": [], "images": []},
        {"instruction": "Q", "input": "x", "output": "7", "system": ""},
        {"instruction": "Q\nx", "input": "", "output": "7"},
        {"input": "Q\nx", "output": "7"},
        {"query": "Q\nx", "response": "7", "rejected_response": "8"},
        {"problem": "Q\nx", "solution": "7"},
        {"src": "Q\nx", "tgt": "7"},
        {"src": ["Q\nx"], "tgt": [], "response": ["8", "7"], "sort": [0, 1]},
        {"src": ["Q\nx"], "tgt": ["7"]},
        {" Question ": "Q\nx", "ANSWER": "7"},
        {"prompt": "Q\nx", "chosen": "7", "rejected": "8"},
        {"conversations": sharegpt(chat("Q\nx")), "chosen": {"from": "gpt", "value": "7"}},
        {"prompt": "Q\nx", "completion": "7", "label": True},
    ],
    ids=str,
)
def test_one_exchange_in_every_layout(llama, row):
    assert brief(llama, [row]) == ["user:Q\nx;assistant:[7;]"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TURNS},
        {"messages": parts(TURNS)},
        {"conversations": sharegpt(TURNS)},
        {"conversations": sharegpt(TURNS[1:]), "system": "S", "tools": "[]"},
        {"instruction": "c", "output": "d", "system": "S", "history": [["a", "b"]]},
        {"query": "c", "response": "d", "system": "S", "history": '[["a", "b"]]'},
        {"src": ["a", "c"], "tgt": ["b", "d"], "context": {"system": "S"}},
    ],
    ids=str,
)
def test_several_turns_in_every_layout(llama, row):
    assert brief(llama, [row]) == ["system:S;user:a;assistant:[b;]user:c;assistant:[d;]"]


def tool_use(call, result, tools):
    question, _, _, answer = TOOL_USE["messages"]
    return {"messages": [question, *call, result, answer], "tools": tools}


CALL = add_call(a=31, b=72)["function"]
CALL_AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
RESULT = TOOL_USE["messages"][2]


@pytest.mark.parametrize(
    "row",
    [
        tool_use(
            [{"role": "assistant", "content": None, "tool_calls": [{"function": CALL_AS_TEXT}]}],
            {"role": "tool", "content": 103},
            json.dumps(TOOL_USE["tools"]),
        ),
        tool_use(
            [{"from": "function_call", "value": json.dumps(CALL)}],
            {"from": "observation", "value": "103"},
            json.dumps([ADD]),
        ),
        tool_use(
            [{"role": "tool_call", "content": json.dumps(CALL_AS_TEXT)}],
            {"role": "tool_response", "content": "103"},
            [json.dumps(ADD)],
        ),
        tool_use(
            [{"from": "function_call", "value": f"<tool_call>\n{json.dumps(CALL)}</tool_call>"}],
            RESULT,
            [ADD],
        ),
        tool_use(
            [{"role": "assistant", "tool_calls": [{"name": "add", "args": CALL["arguments"]}]}],
            RESULT,
            [ADD],
        ),
        tool_use([{"role": "assistant", "function_call": CALL_AS_TEXT}], RESULT, [ADD]),
        tool_use(  # saved from a table, with another row's keys
            [{"role": "assistant", "tool_calls": [add_call(a=31, b=72, city=None)]}],
            RESULT | {"tool_calls": None},
            [ADD | {"strict": None}],
        ),
    ],
)
def test_tool_use_in_every_layout(roomy, row):
    assert brief(roomy, [row]) == brief(roomy, [TOOL_USE])


def test_text_and_several_calls_are_one_answer(roomy):
    calls = [add_call(a=1), add_call(a=2)]
    joined = [{"role": "assistant", "content": "Wait", "tool_calls": calls}]
    apart = [{"role": "tool_call", "content": json.dumps(call["function"])} for call in calls]
    one, other = (
        brief(roomy, [tool_use(call, RESULT, [ADD])])
        for call in (joined, [{"role": "assistant", "content": "Wait"}, *apart])
    )
    assert one == other
    assert one[0].count('"arguments": {"a": ') == 2


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_trained_where_the_template_has_no_field_for_it(llama, field):
    question, answer = chat("Q", "A")
    rows = [{"messages": [question, answer | {field: "why"}]}]
    assert brief(llama, rows) == ["user:Q;assistant:[<think>\nwhy\n</think>\n\nA;]"]


GOOD, BAD = chat("", "d")[1], chat("", "e")[1]


@pytest.mark.parametrize("stage", ["dpo", "rm", "kto"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TURNS[:-1], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": TURNS[:-1], "chosen": "d", "rejected": "e"},
        {"chosen": TURNS, "rejected": [*TURNS[:-1], BAD]},
        {"prompt": "c", "chosen": TURNS, "rejected": [*TURNS[:-1], BAD], "messages": TURNS},
        {"messages": TURNS, "rejected_response": "e"},
        {"messages": TURNS, "rejected_messages": [*TURNS[:-1], BAD]},
        {
            "conversations": sharegpt(TURNS[:-1]),
            "chosen": sharegpt([GOOD])[0],
            "rejected": sharegpt([BAD])[0],
        },
        {
            "instruction": "c",
            "system": "S",
            "history": [["a", "b"]],
            "chosen": "d",
            "rejected": "e",
            "output": "f",
        },
        {
            "query": "c",
            "system": "S",
            "history": [["a", "b"]],
            "response": "d",
            "rejected_response": "e",
        },
        {
            "src": ["a", "c"],
            "tgt": ["b"],
            "response": ["e", "d"],
            "sort": [0, 1],
            "context": {"system": "S"},
        },
    ],
    ids=str,
)
def test_a_pair_in_every_layout(llama, row, stage):
    prompt = "system:S;user:a;assistant:b;user:c;assistant:"
    assert brief(llama, [row], stage=stage) == [f"{prompt}[d;]", f"{prompt}[e;]"]
    assert [sample.preferred for sample in samples_of(llama, [row], stage=stage)] == [True, False]


def test_two_texts_share_their_beginning_as_a_prompt(llama):
    rows = [{"chosen": "The sky is blue.", "rejected": "The sky is black."}]
    assert brief(llama, rows, stage="dpo") == ["The sky is[ blue.</s>]", "The sky is[ black.</s>]"]


def test_verdicts(llama, capsys):
    rows = [
        {"prompt": "Q", "completion": "A", "label": True},
        {"messages": chat("Q", "A"), "label": "FALSE"},
        {"instruction": "Q", "output": "A", "kto_tag": 0},
    ]
    assert [s.preferred for s in samples_of(llama, rows, stage="kto")] == [True, False, False]
    assert [sample.row for sample in samples_of(llama, rows)] == [0]
    assert "Dropped 2 of 3 rows (labelled false): row 1; row 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "stage"),
    [
        ({"text": "Once"}, "pt"),
        ({"text": "Once"}, "sft"),
        ({"text": "<s>Once</s>"}, "pt"),
        ({"messages": [{"role": "assistant", "content": "Once"}]}, "pt"),
        ({"instruction": "Once"}, "pt"),
    ],
)
def test_documents(llama, row, stage):
    assert brief(llama, [row], stage=stage) == ["[Once</s>]"]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": "7"},
        {"Question": "Q", "Answer": "7"},
        {"messages": chat("Q", "7")},
        {"messages": chat("Q"), "solution": "7"},
        {"instruction": "Q", "output": "7"},
        {"prompt": chat("Q"), "completion": chat("", "7")[1:]},
        {"prompt": chat("Q"), "question": "q", "reward_model": {"ground_truth": "7"}},
        {"src": "Q", "tgt": "7"},
    ],
    ids=str,
)
def test_in_rl_the_answer_is_for_rewards_only(llama, row):
    assert brief(llama, [row], stage="grpo") == ["user:Q;assistant:"]
    conversation = prepare(llama, [row], stage="grpo")[0].train[0].conversation
    assert conversation.solution == "7"
    assert row.items() <= conversation.cells.items()


def test_sft_takes_the_worked_form_of_an_answer(llama):
    rows = [{"problem": "Q", "solution": "So 4", "answer": "4"}]
    assert brief(llama, rows) == ["user:Q;assistant:[So 4;]"]


def test_a_prompt_that_has_been_through_the_template_is_not_wrapped_again(llama):
    prompt = "<s><|start|>user\nQ<|end|>\n<|start|>assistant\n"
    rows = [{"prompt": prompt, "completion": answer} for answer in ("A", "A<|end|>\n")]
    assert brief(llama, rows) == ["user:Q;assistant:[A;]"] * 2
    assert brief(llama, rows[:1], stage="grpo") == ["user:Q;assistant:"]


def test_a_column_that_is_named_as_input_joins_the_prompt(llama):
    columns = {"q": "prompt", "more": "input", "a": "response"}
    assert brief(llama, [{"q": "Q", "more": "x", "a": "A"}], columns=columns) == [
        "user:Q\nx;assistant:[A;]"
    ]


def test_renamed_columns(llama, capsys):
    row = {"Frage": "Q", "text": "A", "prompt": "other", "output": "other", "system": "S"}
    columns = {"frage": "question", "text": "response", "system": None}
    assert brief(llama, [row], columns=columns) == ["user:Q;assistant:[A;]"]
    assert "not trained on: prompt, output, system" in capsys.readouterr().err
    with pytest.raises(StropError, match=r"'contxt', which no row has\. Did you mean 'context'"):
        brief(llama, [sums(1)[0] | {"context": "C"}], columns={"contxt": "system"})


def test_fields_that_are_not_trained_on_are_named(llama, capsys):
    question, answer = chat("Q", "A")
    brief(llama, [{"messages": [question | {"country": "X"}, answer], "id": 3}])
    assert "not trained on: id, a message's country" in capsys.readouterr().err


def answered(answer):
    return json.dumps({"messages": [{"role": "user", "content": "Q"}, answer]})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "a", "answer": "b",}', "not valid JSON"),
        ("[1]", "should be a JSON object"),
        ("[" * 100_000, "deeply nested"),
        ('{"body": "a"}', "but found 'body'"),
        ('{"question": null, "answer": "b"}', "'question' is empty"),
        ('{"question": "a"}', "nothing to train on"),
        ('{"question": "a", "answer": null}', "'answer' is empty"),
        ('{"question": "a", "answer": " "}', "'answer' is empty"),
        ('{"question": "a", "answer": NaN}', "should be text"),
        ('{"question": "a", "answer": {"b": 1}}', "should be text"),
        ('{"question": "\\ud83d", "answer": "b"}', "lone surrogate"),
        ('{"question": "a", "instruction": "b", "answer": "c"}', "could be the prompt"),
        ('{"prompt": "a", "output": "b", "response": "c"}', "could be the completion"),
        ('{"prompt": "a", "Prompt": "b", "output": "c"}', "mean the same"),
        ('{"question": "a", "answer": "b", "images": ["x.png"]}', "'images' holds media"),
        ('{"question": "a", "answer": "b", "audio": "x.wav"}', "'audio' holds media"),
        ('{"query": "a", "response": "b", "history": ["ab"]}', "pairs"),
        ('{"src": ["a"], "tgt": ["b", "c"]}', "'tgt' has 2"),
        ('{"question": "a", "answer": "b", "tools": "[{"}', "'tools' is not valid JSON"),
        ('{"messages": "a"}', "not valid JSON"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "no prompt"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no assistant message"),
        (answered({"role": "asistant", "content": "a"}), "Did you mean 'assistant'"),
        (answered({"role": "assistant", "text": "a"}), "has no content"),
        (answered({"role": "assistant", "content": ""}), "an answer is empty"),
        (answered({"role": "assistant", "tool_calls": [{"name": "f", "kwargs": [1]}]}), "'kwargs'"),
        (answered({"role": "assistant", "tool_calls": [{}]}), "object with a name"),
        (answered({"role": "tool_call", "content": '{"name": "f", "arguments": 3}'}), "an object"),
        (answered({"role": "assistant", "content": "a", "weight": 0}), "loss turned off"),
        (answered({"role": "assistant", "content": "a", "loss": 0.5}), "true or false"),
        (answered({"role": "assistant", "content": [{"type": "image_url"}]}), "'image_url'"),
    ],
    ids=lambda value: value[-50:],
)
def test_a_bad_row_is_named_with_its_file_and_line(llama, tmp_path, line, message):
    path = tmp_path / "rows.jsonl"
    path.write_text(f"{json.dumps(sums(1)[0])}\n\n{line}\n{json.dumps(sums(1)[0])}")
    with pytest.raises(StropError, match=f"rows.jsonl, line 3: .*{message}"):
        prepare(llama, path)
    data, _, (problem,) = prepare(llama, path, skip_bad_rows=True)
    assert ([example.row for example in data.train], problem.row) == ([0, 2], 1)


@pytest.mark.parametrize(
    ("row", "stage", "message"),
    [
        (sums(1)[0], "dpo", "needs 'chosen' and 'rejected'"),
        (sums(1)[0], "kto", "needs a 'label'"),
        (sums(1)[0], "pt", "needs the column 'text'"),
        (sums(1)[0] | {"label": "good"}, "kto", "true or false"),
        ({"prompt": "Q", "chosen": "A", "rejected": ""}, "dpo", "'rejected' is empty"),
        ({"chosen": chat("a", "b"), "rejected": chat("c", "d")}, "dpo", "different prompts"),
        (
            {"prompt": "Doc", "chosen": chat("a", "b"), "rejected": chat("a", "c")},
            "dpo",
            "lacks part",
        ),
        ({"prompt": chat("a", "It is"), "completion": " b"}, "sft", "ends inside an answer"),
        (sums(1)[0] | {"chat_template_kwargs": {"tools": []}}, "grpo", "can't set 'tools'"),
        ({"chosen": "Yes", "rejected": "No"}, "dpo", "no prompt"),
    ],
)
def test_rows_that_do_not_suit_the_stage(llama, tmp_path, row, stage, message):
    with pytest.raises(StropError, match=f"line 1: .*{message}"):
        prepare(llama, write_rows(tmp_path / "rows.jsonl", [row]), stage=stage)
