"""Whole runs with the files and habits of other tools."""

import json
import os
import time

import pytest

import strop
from strop.cli import main
from support import TOOL_USE, chat, sums, write_rows

CONFIG = """
model_name_or_path: some/model
stage: {stage}
do_train: true
finetuning_type: lora
dataset: first,second
template: qwen3_nothink
cutoff_len: 48
output_dir: saves/run
overwrite_output_dir: true
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
"""
PLUGIN = """
from swift.plugin import ORM, orms

class Length(ORM):
    def __call__(self, completions, solution, **kwargs):
        return [float(len(text.encode())) for text in completions]

class Unused(ORM):
    def __init__(self):
        import absent

orms["length"], orms["unused"] = Length, Unused
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    catalog = {name: {"file_name": f"{name}.jsonl"} for name in ("first", "second")}
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(catalog))
    return tmp_path


@pytest.mark.parametrize(("stage", "action"), [("sft", "truncated"), ("pt", "split")])
def test_a_llamafactory_config_trains_and_its_run_repeats(
    llama, project, monkeypatch, stage, action
):
    for name, length in ("first", 5), ("second", 60):
        row = (
            {"instruction": "q" * length, "output": "a"}
            if stage == "sft"
            else {"text": "t" * length}
        )
        write_rows(project / f"data/{name}.jsonl", [row])
    (project / "run.yaml").write_text(CONFIG.format(stage=stage))
    run = strop.train("run.yaml", model=llama, max_steps=2)
    (problem,) = run.read_log("problems.jsonl")
    assert (problem["row"], problem["action"]) == (1, action)
    assert (run.config["batch_size"], run.config["lora_rank"]) == (2, 8)
    losses = [step["loss"] for step in run.metrics]

    assert main(["train", "run.yaml", "--model", llama, "--max_steps", "1"]) == 0
    assert len(run.metrics) == 1
    monkeypatch.chdir(project / "data")
    again = strop.train(project / "saves/run.old-1/config.yaml", output_dir="again")
    assert [step["loss"] for step in again.metrics] == losses


def test_overwriting_moves_nothing_that_is_in_use(llama, tmp_path):
    settings = {"dataset": sums(2), "output_dir": tmp_path / "run", "overwrite_output_dir": True}
    run = strop.train(model=llama, **settings)
    with pytest.raises(strop.StropError, match="this run needs"):
        strop.train(model=run, **settings)
    with pytest.raises(strop.StropError, match="nothing to train on"):
        strop.train(model=llama, **settings | {"dataset": [{"prompt": "Q"}]})
    running = run.status | {"state": "running", "pid": os.getpid(), "started": time.time()}
    (run.path / "status.json").write_text(json.dumps(running))
    with pytest.raises(strop.StropError, match="still going"):
        strop.train(model=llama, **settings)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_swift_plugin_gives_rewards(llama, project):
    (project / "plugin.py").write_text(PLUGIN)
    data = write_rows(project / "rows.jsonl", [{"messages": chat("Q"), "solution": "1"}])
    flags = "--rlhf_type grpo --external_plugins plugin.py --reward_funcs length --max_steps 1"
    more = "--max_completion_length 4 --per_device_train_batch_size 8 --output_dir run"
    assert main(["train", "--model", llama, "--dataset", data, *flags.split(), *more.split()]) == 0
    records = list(map(json.loads, (project / "run/completions.jsonl").read_bytes().splitlines()))
    assert [r["reward"] for r in records] == [len(r["completion"].encode()) for r in records]


def test_the_result_keeps_its_tool_format_and_template_variables(roomy, tmp_path):
    settings = {"chat_template_kwargs": {"enable_thinking": False}, "max_steps": 1}
    rows = [TOOL_USE]
    renderer = strop.load(
        strop.train(model=roomy, dataset=rows, output_dir=tmp_path, **settings)
    ).renderer
    assert renderer.template.variables == {"enable_thinking": False}
    assert "<tool_call>" in renderer.tokenizer.apply_chat_template(
        TOOL_USE["messages"], tokenize=False
    )
