import json
import math
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import strop
from strop import StropError
from strop.cli import main
from strop.data.layouts import Spelling, read_conversation
from strop.inference.metrics import Acc
from strop.inference.predictors import answers
from strop.rl.episode import Episode
from support import TEMPLATE, chat, plain_logprobs, samples_of, sums, write_rows

QUICK = {"max_new_tokens": 4, "dtype": "float32"}
YES = [{"question": f"Is {i} fine?", "answer": "y"} for i in range(12)]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    """It has learnt to say y."""
    return strop.train(
        model=llama,
        dataset=YES,
        val_size=4,
        system="Agree.",
        output_dir=tmp_path_factory.mktemp("run"),
        max_steps=25,
        learning_rate=0.01,
        dtype="float32",
    )


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_run_is_scored_on_its_held_out_rows_as_training_did(run):
    report = strop.evaluate(model=run, dtype="float32")
    found, before, after = report["perplexity"], run.validation[0], run.validation[-1]
    assert report.path.parent == run.path / "results"
    assert (found.rows, found.left_out, found.better) == (4, 0, 4)
    assert found.model.value == pytest.approx(math.exp(after["loss"]), rel=1e-4)
    assert found.base.value == pytest.approx(math.exp(before["loss"]), rel=1e-4)
    assert found.difference.high < 0


def test_a_moved_run_finds_the_rows_that_it_had_from_python(run):
    moved = run.path.rename("moved")
    try:
        assert strop.evaluate(model=moved, dtype="float32")["perplexity"].rows == 4
    finally:
        moved.rename(run.path)


def test_perplexity_equals_plain_transformers(llama):
    rows = [*sums(2), {"messages": chat("a", "b", "c", "d")}, {"text": "Long text. " * 70}]
    bad = [{"prompt": "No answer"}, {"prompt": "x" * 600, "answer": "y"}]
    found = strop.evaluate(model=llama, dataset=rows + bad, dtype="float32")["perplexity"]
    network = AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    logprobs = np.concatenate([plain_logprobs(network, s) for s in samples_of(llama, rows)])
    assert found.model.value == pytest.approx(math.exp(-logprobs.mean()), rel=1e-4)
    assert (found.rows, found.left_out, found.base) == (4, 2, None)


def test_the_command_shows_the_base_and_the_rows_that_changed(run, capsys):
    rows = [*YES[:3], {"question": "\x1b[2J?", "answer": "n"}, {"question": "No answer"}]
    rows[0] = {"question": "Is \x1b[2J fine?", "answer": "y"}
    data = write_rows(Path("rows.jsonl"), rows)
    arguments = ["eval", "--model", str(run.path), "--dataset", data, "--metric", "acc"]
    arguments += ["--max_new_tokens", "4", "--dtype", "float32", "--output_dir", "out"]
    assert main(arguments) == 0
    shown = capsys.readouterr().out
    [cells] = [line.split() for line in shown.splitlines() if line.startswith("acc")]
    assert " ".join(cells[1:10:3] + cells[10:]) == "0.750 0.000 +0.750 3 0 4 1"
    assert "rows.jsonl, line 1: acc 0 -> 1" in shown
    assert "\x1b" not in shown
    changed = read(Path("out/changed.jsonl"))
    assert [(line["row"], line["response"]) for line in changed] == [(0, "y"), (1, "y"), (2, "y")]
    assert read(Path("out/scores.jsonl"))[4]["scores"] == {"acc": None}
    # The base gets the system prompt that the run was trained with.
    own, base = (read(Path(f"out/{name}responses.jsonl"))[1] for name in ("", "base_"))
    assert own["prompt_tokens"] == base["prompt_tokens"]
    assert main([*arguments, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads(Path("out/report.json").read_text())
    assert printed["metrics"]["acc"]["difference"]["value"] == 0.75


def test_any_reward_and_pass_at_k(llama):
    Path("mine.py").write_text(
        "def starts(completions, first, **_):\n"
        "    return [f and float(c.startswith(f)) for c, f in zip(completions, first)]\n"
    )

    def tokens(completion_ids):
        return [len(ids) for ids in completion_ids]

    rows = [{"prompt": f"{i}", "first": first} for i, first in enumerate(["a", "b", "c", None])]
    options = {"reward_funcs": ["mine.py:starts", tokens], "reward_weights": [1, 0.5]}
    report = strop.evaluate(model=llama, dataset=rows, regex="[ab]", n=6, **options | QUICK)
    lines = read(report.path / "responses.jsonl")
    hits = [line["responses"].count(first) for line, first in zip(lines, "abc", strict=False)]
    assert 0 < sum(hits) < 12
    assert report["starts"].model.value == pytest.approx(sum(hits) / 18)
    assert (report["starts"].rows, report["starts"].left_out) == (3, 1)
    expected = np.mean([1 - (6 - h) * (5 - h) / 30 for h in hits])
    assert report["starts pass@2"].model.value == pytest.approx(expected)
    assert report["starts pass@6"].model.value == pytest.approx(np.mean(np.array(hits) > 0))
    assert report["tokens"].model.value == 2
    assert report["reward"].model.value == pytest.approx(1 + sum(hits) / 24)
    assert "tokens pass@2" not in report.metrics


def test_responses_are_scored_again_without_the_model(llama, monkeypatch):
    options = {"model": llama, "dataset": sums(3)} | QUICK
    first = strop.evaluate(metric="perplexity", **options)
    assert strop.evaluate(metric=["acc", "perplexity"], **options).path == first.path
    monkeypatch.setattr(answers, "load_engine", None)
    report = strop.evaluate(metric=["length", "accuracy"], **options)
    assert report["length"].model.value == -1
    assert report.notes == ["3 of the model's responses were cut off at the length limit."]


def test_other_results_in_the_folder_survive(llama, run):
    options = {"dataset": sums(2), "output_dir": "out"} | QUICK
    strop.evaluate(model=llama, metric="acc", **options)
    Path("mine").mkdir()
    Path("mine/report.json").write_text("{}")
    before = {path: path.read_bytes() for path in Path().glob("*/*")}
    for changes in ({"model": run}, {"metric": "acc", "seed": 1}, {"output_dir": "mine"}):
        with pytest.raises(StropError, match="Choose another output_dir"):
            strop.evaluate(**{"model": llama} | options | changes)
    assert {path: path.read_bytes() for path in Path().glob("*/*")} == before


def test_an_rl_run_brings_its_rewards_and_notices_changed_data(llama):
    data = write_rows(Path("rows.jsonl"), sums(8))
    rewards = {"reward_funcs": "regex", "reward_regex": r"^\W", "max_completion_length": 3}
    run = strop.train(
        stage="grpo", model=llama, dataset=data, val_size=4, max_steps=1, dtype="float32", **rewards
    )
    report = strop.evaluate(model=run, base_model="none", dtype="float32")
    expected = run.read_log("validation_completions.jsonl")[-4:]
    lines = read(report.path / "responses.jsonl")
    assert [(x["row"], x["response"]) for x in lines] == [
        (x["row"], x["completion"]) for x in expected
    ]
    assert report["regex"].model.value == run.validation[-1]["reward"]
    assert report.base_model is None
    write_rows(Path(data), sums(9))
    with pytest.raises(StropError, match="dataset has changed"):
        strop.evaluate(model=run)


def test_a_runs_own_code_runs_only_when_allowed(llama):
    Path("mine.py").write_text(
        "open('imported', 'w').close()\ndef one(completions):\n    return [1] * len(completions)\n"
    )
    rows = {"dataset": sums(2), "val_dataset": sums(3), "max_completion_length": 2}
    run = strop.train(model=llama, eval_metrics="mine.py:one", dtype="float32", **rows)
    Path("imported").unlink()
    with pytest.raises(StropError, match=r"rewards run code: .*mine\.py:one"):
        strop.evaluate(model=run)
    assert not Path("imported").exists()
    assert strop.evaluate(model=run, trust_remote_code=True, dtype="float32")["one"].rows == 3


def test_a_reward_model_and_a_metric_that_scores_nothing(llama):
    pair = {"prompt": "Q", "chosen": "a", "rejected": "b"}
    judge = strop.train(stage="rm", model=llama, dataset=[pair], dtype="float32")
    report = strop.evaluate(model=llama, dataset=[pair], reward_model=judge, regex="a", **QUICK)
    [line] = strop.infer(model=judge, dataset=[pair], dtype="float32")
    assert report["model"].model.value == pytest.approx(line["response"], abs=1e-5)
    ranked = {"src": "Q", "response": ["b", "a"], "sort": [1, 2]}
    [same] = strop.infer(model=judge, dataset=[ranked], dtype="float32")
    assert same["rejected_response"] == line["rejected_response"]
    with pytest.raises(StropError, match="No row got a score"):
        strop.evaluate(model=llama, dataset=[pair], metric=lambda completions: [None], **QUICK)


def test_a_classifier_gets_its_accuracy(llama):
    rows = [{"text": f"{i} {word}", "label": word} for i in range(6) for word in ("bad", "fine")]
    settings = {"max_steps": 12, "learning_rate": 0.01, "dtype": "float32"}
    run = strop.train(model=llama, task_type="seq_cls", dataset=rows, **settings)
    labels = ["bad", "fine", 0, "BAD", "unknown", 0.5, None]
    report = strop.evaluate(model=run, dataset=[{"text": "1 bad", "label": x} for x in labels])
    found = report["acc"]
    assert (found.model.value, found.rows, found.left_out, found.base) == (0.75, 4, 3, None)
    last = read(report.path / "responses.jsonl")[-1]
    assert last["response"] == "bad"
    assert sum(last["probabilities"].values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"prompt": "q", "completion": "bad", "label": False}, None),
        ({"messages": chat("q", "bad"), "kto_tag": False, "solution": "good"}, "good"),
        ({"prompt": "q", "completion": "good", "label": True}, "good"),
        ({"src": "q", "response": ["bad", "good"], "sort": [1, 2]}, "good"),
        ({"instruction": "q", "output": ["good", "bad"]}, "good"),
        ({"messages": chat("q"), "chosen": "good", "rejected": "bad"}, "good"),
        ({"prompt": "q", "answer": ["good", "fine"]}, ["good", "fine"]),
    ],
)
def test_a_bad_answer_is_no_reference(cells, expected):
    assert read_conversation(cells, Spelling(), "grpo").solution == expected


def test_acc_reads_each_models_reasoning_and_calls():
    row = read_conversation({"prompt": "q", "answer": "ok"}, Spelling(), "grpo")
    assert Acc(None)(row, Episode("[THINK]hm[/THINK]ok")) == 1
    tool = {"name": "f", "parameters": {"properties": {"zip": {"type": "string"}}}}
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"zip": "1"}}]}
    row = read_conversation({"tools": [tool], "messages": [*chat("q"), call]}, Spelling(), "grpo")
    text = "<tool_call><function=f><parameter=zip>1</parameter></function></tool_call>"
    assert Acc(None)(row, Episode(text)) == 1


def test_perplexity_takes_truncate_and_int8(llama):
    options = {"model": llama, "dataset": [{"prompt": "x" * 200, "answer": "y"}], "max_length": 50}
    exact, rounded = (
        strop.evaluate(truncate=True, int8_weights=int8, **options | QUICK)[
            "perplexity"
        ].model.value
        for int8 in (False, True)
    )
    assert exact != rounded == pytest.approx(exact, rel=0.1)


def test_held_out_rows_depend_on_neither_seed_nor_day(llama, monkeypatch):
    Path("dated.jinja").write_text(TEMPLATE.replace("<s>", "<s>{{ strftime_now('%d') }}"))
    data = write_rows(Path("rows.jsonl"), sums(30))
    options = {"model": llama, "max_steps": 1, "seed": 7, "dtype": "float32"}
    run = strop.train(dataset=data, val_dataset=f"{data}#3", output_dir="a", **options)
    found = strop.evaluate(model=run, seed=1, base_model="none", dtype="float32")["perplexity"]
    assert found.model.value == pytest.approx(math.exp(run.validation[-1]["loss"]), rel=1e-4)
    try:
        monkeypatch.setenv("TZ", "AAA+12")
        time.tzset()
        run = strop.train(
            dataset=data, val_size=3, chat_template="dated.jinja", output_dir="b", **options
        )
        monkeypatch.setenv("TZ", "AAA-12")
        time.tzset()
        assert strop.evaluate(model=run, base_model="none", dtype="float32")["perplexity"].rows == 3
    finally:
        monkeypatch.undo()
        time.tzset()


def test_an_adapter_on_another_base_is_compared_with_that(llama, run):
    other = shutil.copytree(llama, Path("other").resolve())
    report = strop.evaluate(model=other, adapter=run, dataset=sums(1), dtype="float32")
    assert report.base_model == str(other)


def test_a_reward_named_reward_and_a_threshold(llama):
    def reward(completions):
        return [0.7] * len(completions)

    options = {"reward_funcs": [reward, "length"], "reward_weights": [2, 0], "pass_threshold": 0.5}
    report = strop.evaluate(model=llama, dataset=sums(1), **options | QUICK)
    assert report["total reward"].model.value == pytest.approx(1.4)
    assert report["reward pass@1"].model.value == 1


def test_rows_keep_their_columns_and_limits_whatever_the_cache(llama, capsys):
    Path("data").mkdir()
    write_rows(Path("data/a.jsonl"), [{"question": "x" * 900, "context": "c", "answer": "a"}])
    options = {"model": llama, "dataset": "data", "result_path": "data/out.jsonl"} | QUICK
    options |= {"truncate": True, "max_length": 512, "ignore_eos": True, "logit_bias": '{"5": 1}'}
    with pytest.raises(StropError, match="raise kv_cache_tokens"):
        strop.infer(kv_cache_tokens=128, **options)
    for _ in range(2):
        [line] = strop.infer(**options)
        assert (line["completion_tokens"], line["columns"]) == (4, {"context": "c"})
    assert "does not see these columns: context" in capsys.readouterr().err
    assert main(["infer", "--model", str(llama), "--logprobs"]) == 2
    assert "logprobs needs a dataset" in capsys.readouterr().err


def test_a_pretraining_run_is_scored_on_answers_too(llama):
    run = strop.train(model=llama, stage="pt", dataset=[{"text": "abc"}], dtype="float32")
    assert strop.evaluate(model=run, dataset=sums(2), dtype="float32")["perplexity"].rows == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": []}, "Give a dataset"),
        ({"output_dir": "x" * 300}, "output_dir should be a path"),
        ({"chat_template": "{% if messages %}" * 30}, "chat_template should be a path"),
        ({"metric": "perplexity", "pass_threshold": 0.5}, "need a metric"),
        ({"pass_at": 4, "n": 2}, "raise n"),
        ({"metric": lambda absent: [0]}, "can't be called"),
        ({"task_type": "embedding"}, "not task_type embedding"),
    ],
)
def test_mistakes(llama, options, message):
    with pytest.raises(StropError, match=message):
        strop.evaluate(**{"model": llama, "dataset": sums(1)} | options)
    assert not list(Path().iterdir())
