import csv
import gzip
import json
import math
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM

import strop
from strop import StropError
from strop.cli import main
from strop.engine import BuiltinEngine
from strop.engine.sequence import Sequence
from strop.inference.predictors import answers
from strop.inference.results import locked
from strop.inference.tasks import load_task
from strop.options.tasks import TaskOptions
from support import END, EOS, TOOL_USE, chat, sums, write_rows, write_tiny_model

QUICK = {"max_new_tokens": 6, "dtype": "float32"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def engine(llama):
    return strop.load(llama, dtype="float32")


def infer(model, dataset, **options):
    return list(strop.infer(model=model, dataset=dataset, **QUICK | options))


def command(model, *arguments):
    quick = ["--max_new_tokens", "6", "--dtype", "float32"]
    return ["infer", "--model", str(model), *quick, *map(str, arguments)]


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def greedy(engine, messages):
    return engine.generate([messages], temperature=0, max_new_tokens=6)[0][0]


def test_every_layout_is_prompted_without_its_answer(llama, engine):
    turns = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
    rows = [
        {"question": "Why?", "answer": "So.", "id": "007"},
        {"instruction": "Why?", "input": "", "output": "So."},
        {"messages": chat("Why?", "So.")},
        {"conversations": turns},
        {"prompt": chat("Why?"), "completion": [{"role": "assistant", "content": "So."}]},
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
        {"src": ["Why?"], "tgt": ["So."]},
        {"text": "Why?"},
        {"messages": chat("Hi", "Yes?", "Why?", "So.")},
    ]
    lines = infer(llama, rows)
    assert [line["row"] for line in lines] == list(range(9))
    assert {line["response"] for line in lines[:8]} == {greedy(engine, chat("Why?")).text}
    assert len({line["prompt_tokens"] for line in lines[:8]}) == 1
    assert lines[8]["response"] == greedy(engine, chat("Hi", "Yes?", "Why?")).text
    assert [line.get("reference") for line in lines] == ["So."] * 7 + [None, "So."]
    assert lines[0]["columns"] == {"id": "007"}


def test_every_container_and_val_dataset(llama):
    rows = sums(2)
    Path("a.json").write_text(json.dumps(rows))
    Path("b.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "c.parquet")
    with Path("d.csv").open("w") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    files = "a.json", "b.jsonl.gz", "c.parquet", "d.csv"
    assert main(command(llama, "--val_dataset", *files, "--result_path", "out/r.jsonl")) == 0
    lines = lines_of("out/r.jsonl")
    assert [line["row"] for line in lines] == list(range(8))
    assert [line["response"] for line in lines] == [x["response"] for x in infer(llama, rows)] * 4


def test_a_failed_sample_is_counted(llama, monkeypatch):
    failures, append = iter(["Broken."]), Sequence.append

    def failing_once(sequence, *drawn):
        cause = next(failures, None)
        return sequence.fail(cause, 0) if cause else append(sequence, *drawn)

    monkeypatch.setattr(Sequence, "append", failing_once)
    results = strop.infer(model=llama, dataset=sums(3), n=2, **QUICK)
    assert [s.get("error") for line in results for s in line["samples"]] == ["Broken."] + [None] * 5
    assert results.errors == 1


def test_a_bad_row_gets_an_error_and_the_rest_go_on(llama, capsys):
    rows = [{"prompt": "a"}, {"prompt": "b" * 600, "id": 7}, {"nothing": math.nan}, {"prompt": "c"}]
    path = write_rows(Path("rows.jsonl"), rows)
    with Path(path).open("a") as file:
        file.write('{"prompt": \n{"prompt": "d\\u2028\\u009b"}\n')
    results = strop.infer(model=llama, dataset=path, **QUICK)
    lines = lines_of(results.path)
    assert [line["response"] is None for line in lines] == [False, True, True, False, True, False]
    assert "line 2: too long" in lines[1]["error"]
    assert lines[1]["columns"] == {"id": 7}
    assert "NaN" not in results.path.read_text()
    assert (len(results), results.errors) == (6, 3)
    assert "3 of 6 rows have an error" in capsys.readouterr().err
    cut = infer(llama, rows[1:2], truncate=True)[0]
    assert (cut["prompt_tokens"], cut["truncated"]) == (512 - 6, True)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"q": "a"}], {}, "No row can be used.*`columns` can rename"),
        ([{"prompt": "a"}], {"columns": {"promt": "prompt"}}, "which no row has"),
        ([{"prompt": "a"}], {"metric": "acc"}, "acc needs text"),
        ([{"prompt": "a"}], {"metric": "roug"}, "Did you mean 'rouge'"),
        ([{"prompt": "a"}], {"result_path": "."}, "not a regular file"),
        ([], {}, "'dataset' is required"),
    ],
)
def test_mistakes_show_before_anything_is_written(llama, rows, options, message):
    with pytest.raises(StropError, match=message):
        infer(llama, rows, **options)
    assert not list(Path().iterdir())


def test_a_fault_of_the_options_is_not_written_into_each_row(llama):
    with pytest.raises(StropError, match="regex"):
        infer(llama, sums(2), regex="(", result_path="r.jsonl")
    lines = infer(llama, sums(2), regex="[ab]{3}", result_path="r.jsonl")
    assert [len(line["response"]) for line in lines] == [3, 3]


def test_samples_and_their_logprobs(llama, engine):
    rows = [{"prompt": "Same"}] * 2
    lines = infer(llama, rows, n=3, top_logprobs=2)
    assert len({text for line in lines for text in line["responses"]}) == 6
    assert lines[0]["response"] == lines[0]["responses"][0]
    assert infer(llama, rows, n=3, top_logprobs=2, seed=1)[0]["responses"] != lines[0]["responses"]
    sample, prompt = lines[1]["samples"][2], engine.renderer.prompt_ids(chat("Same"))
    ids = torch.tensor([prompt + sample["token_ids"]])
    plain = AutoModelForCausalLM.from_pretrained(llama)(ids).logits[0, len(prompt) - 1 : -1]
    expected = plain.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
    assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert [best[0]["id"] for best in sample["top_logprobs"]] == plain.argmax(-1).tolist()


def test_a_sample_of_the_rows_keeps_their_numbers_and_responses(llama):
    whole = infer(llama, sums(12), temperature=1)
    some = infer(llama, sums(12), temperature=1, val_dataset_sample=4)
    numbers = [line["row"] for line in some]
    assert numbers == sorted(set(numbers)) != [0, 1, 2, 3]
    assert [line["response"] for line in some] == [whole[n]["response"] for n in numbers]


def test_the_batch_stays_full_while_lines_are_written(llama, monkeypatch):
    seen, step = [], BuiltinEngine._step

    def watched(engine):
        queued = len(engine.scheduler.running) + len(engine.scheduler.waiting)
        seen.append((queued, Path("r.jsonl").read_bytes().count(b"\n")))
        step(engine)

    monkeypatch.setattr(BuiltinEngine, "_step", watched)
    uneven = {"temperature": 1, "logit_bias": {END: 4}, "max_new_tokens": 12}
    infer(llama, sums(60), result_path="r.jsonl", max_batch_size=4, write_batch_size=5, **uneven)
    queued, written = zip(*seen, strict=True)
    assert max(queued) == 8
    # It falls only at the end, and never rises again.
    assert list(queued) == sorted(queued, reverse=True)
    assert len(set(written)) > 6
    assert {count % 5 for count in written} == {0}


def test_few_finished_rows_wait_behind_a_slow_one(llama, monkeypatch):
    monkeypatch.setattr(answers, "MOST_BATCHES_AHEAD", 3)
    ahead, start = [], answers.Answers._start

    def watched(self, row, *others):
        ahead.append(row.number - Path("r.jsonl").read_bytes().count(b"\n"))
        return start(self, row, *others)

    monkeypatch.setattr(answers.Answers, "_start", watched)
    lines = infer(llama, sums(1) + [{}] * 30, result_path="r.jsonl", max_batch_size=2)
    assert (len(lines), max(ahead)) == (31, 5)


def test_a_file_that_is_cut_anywhere_is_completed(llama):
    options = {"result_path": "r.jsonl", "n": 2}
    infer(llama, [*sums(4), {}, *sums(2)], **options)
    whole = Path("r.jsonl").read_bytes()
    second = whole.index(b"\n") + 1
    cuts = [whole[:end] for end in (0, 3, second - 1, second, second + 30, len(whole) - 9)]
    for cut in (*cuts, whole[: second + 4] + bytes(99), whole):
        Path("r.jsonl").write_bytes(cut)
        infer(llama, [*sums(4), {}, *sums(2)], max_batch_size=3, **options)
        assert Path("r.jsonl").read_bytes() == whole


@pytest.mark.slow
def test_a_killed_job_goes_on(llama):
    data = write_rows(Path("rows.jsonl"), sums(400))
    arguments = command(llama, "--dataset", data, "--n", 2, "--max_batch_size", 2, "--result_path")
    path = Path("killed.jsonl")
    with subprocess.Popen([sys.executable, "-m", "strop", *arguments, path]) as job:
        while job.poll() is None and not (path.exists() and path.stat().st_size > 2000):
            time.sleep(0.005)
        job.send_signal(signal.SIGSTOP)
        refused = main([*arguments, str(path)])
        job.kill()
    assert (job.returncode, refused) == (-signal.SIGKILL, 2)
    assert 0 < len(lines_of(path)) < 400
    subprocess.run([sys.executable, "-m", "strop", *arguments, path], check=True)
    assert main([*arguments, "unbroken.jsonl"]) == 0
    assert path.read_bytes() == Path("unbroken.jsonl").read_bytes()
    assert [line["row"] for line in lines_of(path)] == list(range(400))


def test_another_jobs_results_are_never_touched(llama):
    model, path = shutil.copytree(llama, "model"), Path("r.jsonl")
    infer(model, sums(3), result_path=path)
    first, second, _ = path.read_bytes().splitlines(keepends=True)

    def refused(content, message, rows=3, **options):
        path.write_bytes(content)
        with pytest.raises(StropError, match=message):
            infer(model, sums(rows), result_path=path, **options)
        assert path.read_bytes() == content

    refused(first + second[:-9], "with other rows", rows=4)
    refused(first[:-9], "something else", rows=4)
    for options in ({"temperature": 0.5}, {"system": "Be brief."}, {"max_new_tokens": 7}):
        refused(first, "with other options", **options)
    refused(first + first, "changed at line 2")
    for foreign in (b"notes", b"\n", b"\0\0", b'{"row": 0, "response": "mine"}\n', b"[1]\n"):
        refused(foreign, "something else")
    with locked(path):
        refused(first, "still writing")
    network = AutoModelForCausalLM.from_pretrained(llama)
    network.lm_head.weight.data *= 2
    network.save_pretrained(model)
    refused(first, "other weights")


def test_default_paths_are_found_again_and_differ_between_jobs(llama):
    run = strop.train(model=llama, dataset=sums(2), output_dir="run", max_steps=1, dtype="float32")
    first = strop.infer(model=run, dataset=sums(2), **QUICK)
    assert first.path.parent == run.path / "results"
    assert strop.infer(adapters="run/final", dataset=sums(2), **QUICK).path == first.path
    assert strop.infer(model=run, dataset=sums(3), **QUICK).path != first.path
    assert strop.infer(model=llama, dataset=sums(2), **QUICK).path.parent.samefile("results")


def test_transformers_and_beams_through_the_command(llama, engine):
    data = write_rows(Path("rows.jsonl"), sums(2))
    arguments = command(llama, "--dataset", data, "--infer_backend", "transformers", "--logprobs")
    assert main([*arguments, "--result_path", "greedy.jsonl"]) == 0
    assert main([*arguments, "--result_path", "beams.jsonl", "--num_beams", "3"]) == 0
    plain = AutoModelForCausalLM.from_pretrained(llama)
    for row, one, beam in zip(
        sums(2), *map(lines_of, ("greedy.jsonl", "beams.jsonl")), strict=True
    ):
        assert one["token_ids"] == greedy(engine, chat(row["question"])).token_ids
        ids = torch.tensor([engine.renderer.prompt_ids(chat(row["question"]))])
        best = plain.generate(ids, num_beams=3, max_new_tokens=6, eos_token_id=[EOS, END])
        assert beam["token_ids"] == best[0, ids.shape[1] :].tolist()


def test_tool_calls_are_parsed_and_scored(tmp_path, capsys):
    model = write_tiny_model(tmp_path / "roomy", "llama", max_position_embeddings=4096)
    row = TOOL_USE | {"messages": TOOL_USE["messages"][:2]}
    call = r'<tool_call>\{"name": "add", "arguments": \{"b": 72, "a": 31\}\}</tool_call>'
    other = json.loads(json.dumps(row).replace("72", "73"))
    results = strop.infer(
        model=model,
        dataset=[row, other],
        regex=call,
        metric="acc",
        **QUICK | {"max_new_tokens": 99},
    )
    line = next(iter(results))
    assert line["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 31, "b": 72}}
    assert line["reference_tool_calls"] == row["messages"][1]["tool_calls"]
    assert results.metrics["acc"].model.value == 0.5


def test_metrics_are_printed_and_leave_out_rows_without_an_answer(llama, capsys):
    rows = [{"prompt": "a", "answer": answer} for answer in ("猫e\u0301", "猫跑", None)]
    data = write_rows(Path("rows.jsonl"), rows)
    assert (
        main(command(llama, "--dataset", data, "--regex", "猫é", "--metric", "acc", "rouge")) == 0
    )
    table = [line.split() for line in capsys.readouterr().out.splitlines()[1:5]]
    figures = {cells[0]: (cells[1], *cells[-2:]) for cells in table}
    assert figures == {
        "acc": ("0.500", "2", "1"),
        "rouge-1": ("0.750", "2", "1"),
        "rouge-2": ("0.500", "2", "1"),
        "rouge-l": ("0.750", "2", "1"),
    }


def test_embeddings(llama):
    rows = [{"text": "One"}, {"text": "x" * 600}, {"query": "Two", "response": "Not this"}]
    lines = infer(llama, rows, task_type="embedding")
    task = load_task(TaskOptions(model=llama, task_type="embedding"))
    assert "tokens" in lines[1]["error"]
    for line, vector in zip(lines[::2], task.embed(["One", "Two"]), strict=True):
        assert line["response"] == pytest.approx(vector, abs=1e-5)
    assert "error" not in infer(llama, rows, task_type="embedding", truncate=True)[1]


def test_rerankers_take_each_way_to_give_documents(llama):
    judge = strop.train(
        stage="rm",
        model=llama,
        dataset=[{"prompt": "Q", "chosen": "A", "rejected": "B"}],
        output_dir="run",
        learning_rate=0.01,
        dtype="float32",
    )
    listed = {"positive_messages": [chat("A")], "negative_messages": [chat("B")]}
    rows = [
        {"query": "Q", "Document": "A"},
        {"query": "Q", "response": "A"},
        {"query": "Q", "documents": ["A", "B"]},
        {"messages": chat("Q")} | listed,
        {"query": "Q"},
    ]
    lines = infer(judge, rows, task_type="reranker")
    scores = load_task(TaskOptions(model=judge, task_type="reranker")).rerank("Q", ["A", "B"])
    for line, expected in zip(lines, [scores[0], scores[0], scores, scores], strict=False):
        assert line["response"] == pytest.approx(expected, abs=1e-5)
    assert "needs the column 'document'" in lines[4]["error"]
    pairs = [{"prompt": "Q", "chosen": a, "rejected": b} for a, b in ("AB", "AB", "BA")]
    report = strop.evaluate(model=judge, dataset=pairs)
    assert report["acc"].model.value == pytest.approx(2 / 3)
