import csv
import gzip
import io
import json

import datasets
import pandas as pd
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from strop import StropError
from strop.data.reading import find_origins, json_rows
from strop.options import DataOptions
from support import TOOL_USE, add_call, brief, chat, prepare, sums, write_rows

ROWS = [
    {"question": 'Caf\u00e9\u2028, "a;b"\n\tnext?', "answer": "007"},
    {"question": "NA", "answer": "2024-01-02"},
    {"question": "null", "answer": "1.50"},
]


def read(*names, **settings):
    options = DataOptions(model="m", dataset=list(names), **settings)
    return [row for origin in find_origins(options) for row in origin.rows()]


def table(delimiter=",", header=("question", "answer"), **settings):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **settings)
    writer.writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
FILES = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "blank.jsonl": "\n" + LINES.replace("\n", "  \n \n") + "\n\n",
    "list.json": json.dumps(ROWS, indent=2),
    "flat.json": json.dumps(ROWS),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "spread.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "comma.csv": table(),
    "UPPER.CSV": table(quoting=csv.QUOTE_ALL),
    "semicolon.csv": table(";"),
    "tab.tsv": table("\t"),
    "header.csv": table(header=(" Question", "ANSWER ")),
    "title.csv": "Questions, as of May;\n\n" + table(";"),
    "word.csv": "Text\n" + table(),
    "comma-title.csv": "Question, answer and source list\n" + table(),
    "excel.csv": "sep=;\nMy set;;\n" + table(";", ("question", "answer", "")) + ";;\n\n",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saved", ["plainly", "on Windows", "zipped"])
def test_files_as_people_save_them(llama, tmp_path, name, saved):
    content = FILES[name].encode()
    if saved == "on Windows":
        content = b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n")
    elif saved == "zipped":
        name, content = f"{name}.gz", gzip.compress(content, mtime=0)
    (tmp_path / name).write_bytes(content)
    assert brief(llama, tmp_path / name) == brief(llama, ROWS)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_joined_files_have_their_header_twice(tmp_path, quoting):
    (tmp_path / "a.csv").write_bytes(2 * table(quoting=quoting).encode("utf-8-sig"))
    assert [row.cells for row in read(tmp_path / "a.csv")] == 2 * ROWS


def test_spaces_after_commas(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, completion, system\nQ, "A, B",\n')
    assert read(tmp_path / "a.csv")[0].cells == {"prompt": "Q", "completion": "A, B", "system": ""}


def test_messages_in_a_csv_cell(llama, tmp_path):
    cells = [json.dumps([message]) for message in chat("Q", "A")]
    pd.DataFrame([cells], columns=["prompt", "completion"]).to_csv(tmp_path / "a.csv")
    assert brief(llama, tmp_path / "a.csv") == ["user:Q;assistant:[A;]"]


def test_plain_text_has_a_document_on_each_line(llama, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"One\r\n\r\n Two")
    assert brief(llama, tmp_path / "a.txt", stage="pt") == ["[One</s>]", "[ Two</s>]"]


@pytest.mark.parametrize(
    ("name", "lines"),
    [("list.json", [2, 6, 10]), ("title.csv", [4, 6, 7]), ("blank.jsonl", [2, 4, 6])],
)
def test_rows_know_their_line(tmp_path, name, lines):
    (tmp_path / name).write_text(FILES[name])
    assert [row.place for row in read(tmp_path / name)] == [
        f"{tmp_path / name}, line {n}" for n in lines
    ]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)
)


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=8), st.integers(2, 40))
def test_a_list_is_read_in_blocks_of_any_size(rows, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "BLOCK", block)
        found = json_rows.read_json(io.StringIO(json.dumps(rows, indent=1)), "a", is_lines=False)
        assert [row.cells for row in found] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n", "has no rows"),
        ("a.json", b"[]", "has no rows"),
        ("a.csv", b"prompt,completion\n", "has no rows"),
        ("a.jsonl", "{}".encode("utf-16"), "not UTF-8"),
        ("a.csv", "prompt,completion\n\u00e9,b".encode("cp1252"), "not UTF-8"),
        ("a.json", b'[\n{"prompt": "a", "output": "b"},\n{"prompt": a}]', "line 3: not valid JSON"),
        ("a.json", b'[\n{"prompt": "a", "output": "b"},\n', "ends before its list"),
        ("a.csv", b"Frage,Antwort\nprompt,b\n", "found 'Frage', 'Antwort'"),
        ("a.csv", b"Frage,Antwort\na,b\nquestion,answer\nc,d", "found 'Frage', 'Antwort'"),
        ("a.csv", b"prompt,output,system\na,b\nc,d\n", "line 2: it has 2 cells"),
        (
            "a.csv",
            b"prompt,output\na,[{'role': 'assistant'}]\n",
            "holds messages, but is not valid",
        ),
        ("a.csv", b"prompt,output\na,b,c\n", "line 2: it has 3 cells"),
        ("a.csv", b'prompt,output\na,b\n"c,d\ne,f\n', "line 3: a quotation mark"),
        ("a.csv", b"prompt,output,output\na,b,c\n", "'output' twice"),
        ("a.jsonl.gz", b"plain", "Can't read the dataset"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "Can't read the dataset"),
        ("a.parquet", b"plain", "Can't read the dataset"),
        ("a.xlsx", b"plain", "save it as one of"),
    ],
)
def test_bad_files(llama, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StropError, match=message):
        prepare(llama, tmp_path / name)


def test_cells_stay_as_typed(llama, tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "instruction,input,output\nNA,,007\n2024-01-02,null,1.50\n"
    )
    assert brief(llama, path) == [
        "user:NA;assistant:[007;]",
        "user:2024-01-02\nnull;assistant:[1.50;]",
    ]


def test_other_rows_never_change_a_rows_types(llama, tmp_path):
    rows = [{"question": "Q", "answer": 7}, {"question": "Q", "answer": 1.5}]
    alone = ["user:Q;assistant:[7;]", "user:Q;assistant:[1.5;]"]
    for order in 1, -1:
        assert brief(llama, write_rows(tmp_path / "a.jsonl", rows[::order])) == alone[::order]


def test_a_row_of_a_table_means_what_it_does_alone(roomy, tmp_path):
    question, call, *rest = TOOL_USE["messages"]
    other = TOOL_USE | {"messages": [question, call | {"tool_calls": [add_call(a=1)]}, *rest]}
    rows = [TOOL_USE, other, {"messages": chat("Q", "A"), "tools": None}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    alone = [brief(roomy, [row])[0] for row in rows]
    assert brief(roomy, tmp_path / "a.parquet") == alone
    assert brief(roomy, datasets.Dataset.from_list(rows)) == alone


def test_a_data_frame_with_gaps(llama):
    rows = [*sums(1), {"instruction": "Q", "output": "A"}]
    assert brief(llama, pd.DataFrame(rows)) == brief(llama, rows)


def test_verls_parquet_reaches_rewards_untouched(llama, tmp_path):
    row = {
        "data_source": "sums",
        "prompt": chat("Q"),
        "reward_model": {"style": "rule", "ground_truth": "7"},
        "extra_info": {"index": 0, "note": None},
    }
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    conversation = prepare(llama, tmp_path / "a.parquet", stage="grpo")[0].train[0].conversation
    assert (conversation.cells, conversation.solution) == (row, "7")


def test_folders_and_globs(tmp_path, capsys):
    (tmp_path / "sub").mkdir()
    for name in ("b.jsonl", "a.jsonl", "sub/c.jsonl", ".hidden.jsonl", "notes.txt"):
        write_rows(tmp_path / name, [{"text": name}])
    assert [row.cells["text"] for row in read(tmp_path)] == ["a.jsonl", "b.jsonl", "sub/c.jsonl"]
    assert "notes.txt" in capsys.readouterr().err
    assert [row.cells["text"] for row in read(tmp_path / "*.jsonl")] == ["a.jsonl", "b.jsonl"]
    with pytest.raises(StropError, match=r"no such file\. Did you mean '.*/a\.jsonl'"):
        read(tmp_path / "a.jsonk")


def test_a_folders_test_split_is_not_trained_on(tmp_path):
    for name in ("train-0.jsonl", "train-1.jsonl", "testset.jsonl", "dev.jsonl"):
        write_rows(tmp_path / name, [{"text": name}])
    assert [row.cells["text"] for row in read(tmp_path)] == ["train-0.jsonl", "train-1.jsonl"]
    assert [row.cells["text"] for row in read(f"{tmp_path}@test")] == ["testset.jsonl"]
    options = DataOptions(model="m", dataset=tmp_path, val_dataset=tmp_path)
    assert find_origins(options, held_out=True)[0].paths == [tmp_path / "dev.jsonl"]


def test_dataset_info(llama, tmp_path):
    turns = [{"who": "A", "says": "Q"}, {"who": "B", "says": "7"}]
    write_rows(tmp_path / "talk.jsonl", [{"talk": turns, "fine": False}])
    write_rows(
        tmp_path / "pairs.jsonl",
        [{"input": "Q", "more": "x", "up": "7", "system": "undeclared", "down": "8"}],
    )
    tags = {"role_tag": "who", "content_tag": "says", "user_tag": "A", "assistant_tag": "B"}
    columns = {"prompt": "input", "query": "more", "chosen": "up", "rejected": "down"}
    catalog = {
        "talk": {
            "file_name": "talk.jsonl",
            "formatting": "sharegpt",
            "columns": {"messages": "talk", "kto_tag": "fine"},
            "tags": tags,
            "num_samples": 2,
        },
        "pairs": {"file_name": "pairs.jsonl", "ranking": True, "columns": columns},
        "absent": {"file_name": "absent.json"},
        "scripted": {"script_url": "x"},
        "broken": 3,
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps(catalog), encoding="utf-8-sig")
    assert brief(llama, ["talk", "pairs"], dataset_dir=tmp_path, stage="kto") == [
        *["user:Q;assistant:[7;]"] * 2,
        "user:Q\nx;assistant:[7;]",
        "user:Q\nx;assistant:[8;]",
    ]
    mistakes = {
        "absent": "absent.json, which does not exist",
        "scripted": "needs file_name or hf_hub_url",
        "broken": "is not valid",
        "takl": "Did you mean 'talk'",
    }
    for name, message in mistakes.items():
        with pytest.raises(StropError, match=message):
            read(name, dataset_dir=tmp_path)
