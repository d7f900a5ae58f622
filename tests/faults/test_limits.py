"""What is over a limit is refused without being read: the files here are larger than the memory
that their reader may take."""

import gzip
import json
import os
import sys

import pyarrow
import pytest
from pyarrow import parquet

from faults import confinement, jobs
from faults.victims import passes_in_child, refusal
from strop.data.layouts import Spelling
from strop.data.reading.files import read_file
from strop.errors import StropError
from strop.limits import MOST_LEVELS, MOST_ROW_CHARACTERS
from strop.options.config_file import read_config
from support import prepare

CAP, HUGE = 2**28, 2**30
STARTS = {
    "a.jsonl": '{"text": "a"}\n{"text": "',
    "a.json": '[{"text": "a"},\n{"text": "',
    "a.csv": "text\n",
    "a.txt": "a\n",
}


def sparse(path, start):
    path.write_text(start)
    os.truncate(path, HUGE)
    return path


def refusals_under_the_cap(commands):
    confinement.cap_memory(CAP)
    return [refusal(*words) for words in commands]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_huge_files_are_refused_under_a_memory_cap(llama, rows, tmp_path):
    files = {sparse(tmp_path / name, start): "line 2" for name, start in STARTS.items()}
    packed = gzip.compress(b"a" * 2**24, 1) * (HUGE // 2**24)
    (tmp_path / "b.jsonl.gz").write_bytes(packed)
    open_quote = gzip.compress(b'text\n"') + gzip.compress((b"a" * 4095 + b"\n") * 4096, 1) * 64
    (tmp_path / "b.csv.gz").write_bytes(open_quote)
    table = pyarrow.table({"text": ["a" * CAP]})
    parquet.write_table(table, tmp_path / "b.parquet", compression="zstd", use_dictionary=False)
    files |= {tmp_path / "b.jsonl.gz": "line 1", tmp_path / "b.csv.gz": "line 2"}
    files |= {tmp_path / "b.parquet": "in rows 0 to 0"}
    cases = [
        (words, f"{path}, {place}: the row is over the limit of 16,777,216 characters. Split it")
        for path, place in files.items()
        for words in (
            ["data", "--model", llama, "--dataset", path],
            jobs.infer(llama, path, tmp_path),
        )
    ]
    data, too_large = ["data", "--model", llama, "--dataset", rows], "over the limit of 4,194,304"
    sparse(tmp_path / "dataset_info.json", "{")
    sparse(tmp_path / "out.jsonl", "mine")
    cases += [
        (["train", sparse(tmp_path / "c.yaml", "a: ")], too_large),
        (["train", sparse(tmp_path / "c.json", "{")], too_large),
        ([*data, "--dataset_dir", tmp_path], too_large),
        ([*data, "--chat_template", sparse(tmp_path / "c.jinja", "{%")], too_large),
        (jobs.infer(llama, rows, tmp_path), "holds something else"),
    ]
    said = passes_in_child(refusals_under_the_cap, [words for words, _ in cases])
    for (_, expected), message in zip(cases, said, strict=True):
        assert expected in message


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "txt", "parquet"])
def test_the_limit_is_for_each_row(tmp_path, suffix):
    def lengths(*sizes):
        path, texts = tmp_path / f"a.{suffix}", ["a" * size for size in sizes]
        lines = [json.dumps({"text": text}) for text in texts] if "json" in suffix else texts
        if suffix == "parquet":
            parquet.write_table(pyarrow.table({"text": texts}), path)
        else:
            forms = {"json": "[{}]".format(",".join(lines)), "csv": "\n".join(["text", *lines])}
            path.write_text(forms.get(suffix, "\n".join(lines)))
        return [len(row.cells["text"]) for row in read_file(path, Spelling({}))]

    assert lengths(*(sizes := [MOST_ROW_CHARACTERS - 20, 5, 2**20])) == sizes
    with pytest.raises(StropError, match="over the limit"):
        lengths(5, MOST_ROW_CHARACTERS + 1, 5)


def nested(levels):
    return "[" * levels + "]" * levels


@pytest.mark.parametrize("levels", [MOST_LEVELS, 900, 10**6])
def test_deep_rows_are_bad_rows(llama, tmp_path, levels):
    deep, fine = (f'{{"text": "a", "b": {nested(n)}}}' for n in (levels, MOST_LEVELS - 1))
    (tmp_path / "a.jsonl").write_text(f"{fine}\n{deep}")
    data, _, (problem,) = prepare(llama, tmp_path / "a.jsonl", stage="pt", skip_bad_rows=True)
    assert (len(data.train), problem.row, "100 levels" in problem.cause) == (1, 1, True)
    (tmp_path / "a.json").write_text(f"[{fine},\n{deep}]")
    (tmp_path / "a.csv").write_text(f"messages\n{nested(levels + 1)}")
    for name in "a.json", "a.csv":
        with pytest.raises(StropError, match=r"line 2: .*100 levels"):
            prepare(llama, tmp_path / name, stage="pt" if name == "a.json" else "sft")


def test_a_deep_table_is_refused(tmp_path):
    value = "a"
    for _ in range(MOST_LEVELS + 1):
        value = {"b": value}
    parquet.write_table(pyarrow.table({"b": [value]}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(StropError, match="nested"):
        list(read_file(tmp_path / "a.parquet", Spelling({})))


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
@pytest.mark.parametrize("levels", [MOST_LEVELS, pytest.param(10**6, marks=pytest.mark.slow)])
def test_deep_configs_are_refused(tmp_path, name, levels):
    (tmp_path / name).write_text(f'{{"columns": {nested(levels)}}}')
    assert "the limit is 100 levels" in refusal("train", tmp_path / name)


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_work_but_cannot_multiply(tmp_path, form):
    lines = ["a0: &a0 {x: 1}"]
    lines += [f"a{n + 1}: &a{n + 1} {form.format(f'*a{n},' * 10)}" for n in range(12)]
    (config := tmp_path / "a.yaml").write_text("\n".join(lines[:2]))
    assert read_config(config)["a1"] in ([{"x": 1}] * 10, {"x": 1})
    config.write_text("\n".join(lines))
    assert "aliases repeat over the limit" in refusal("train", config)
