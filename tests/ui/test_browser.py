"""The page in a real browser, with real jobs."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import httpx
import pytest
import yaml
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

import strop
from browsing import Visitor, chromium, web_ui
from rollout_servers import until
from strop.runs.folder import Run
from strop.ui.words import CHINESE
from support import sums, write_rows

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)> ${1+1} {{x}} **b**"
PAIRS = [{"prompt": f"Q{i}", "chosen": f"good {i}", "rejected": "bad"} for i in range(4)]
REWARD = (
    "def letters(completions, **_):\n    return [sum(map(str.isalpha, c)) for c in completions]\n"
)


@pytest.fixture(scope="module")
def ui(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("ui")
    (data := folder / "data").mkdir()
    (folder / "models").mkdir()
    (folder / "models/tiny").symlink_to(llama)
    write_rows(data / "my sums.jsonl", [{"prompt": MARKUP, "completion": MARKUP}, *sums(7)])
    write_rows(data / "pairs.jsonl", PAIRS)
    write_rows(data / "bad.jsonl", [*sums(2), {"nothing": 1}])
    (data / "dataset_info.json").write_text(json.dumps({"listed": {"file_name": "my sums.jsonl"}}))
    (data / "rewards.py").write_text(REWARD)
    with web_ui(folder, "--model_dir", "models") as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visitor(browser, ui):
    yield (visitor := Visitor(browser, ui.url))
    assert not visitor.errors
    assert [url for url in visitor.requests if not url.startswith((ui.url, "blob:", "data:"))] == []
    assert not visitor.page.locator(".board img").count()
    visitor.page.close()


@pytest.fixture(scope="module")
def tuned(ui):
    """As if from a terminal."""
    options = {"model": ui.folder / "models/tiny", "dataset": sums(12), "val_size": 4}
    return strop.train(**options, output_dir=ui.runs / "tuned", learning_rate=3e-2, max_steps=40)


def choose(visitor, dataset="my sums.jsonl", **values):
    visitor.pick("train-model", "tiny")
    visitor.pick("train-dataset", dataset)
    visitor.fill("train", **values)


def expect_state(visitor, board, state):
    expect(visitor.at(board).locator(".badge").first).to_have_attribute("data-state", state)


def start(visitor, state):
    name = visitor.box("train-output_dir").input_value()
    visitor.press("Start")
    expect(visitor.at("train-progress").locator("h3")).to_have_text(name)
    expect_state(visitor, "train-progress", state)


def points(visitor, board):
    return int(visitor.at(board).locator("figure").first.get_attribute("data-points"))


def test_sft_outlives_the_page_and_the_ui_and_is_stopped_and_resumed(ui, visitor):
    choose(visitor, output_dir="long", max_steps=10**5, batch_size=2)
    visitor.press("Preview the data")
    expect(visitor.page.locator(".sample mark").first).to_contain_text(MARKUP)
    expect(visitor.page.locator(".histogram")).to_be_visible()

    start(visitor, "running")
    first = points(visitor, "train-progress")
    until(lambda: points(visitor, "train-progress") > first)
    visitor.reload()
    expect(visitor.at("train-progress")).to_contain_text("Time left")

    visitor.page.goto("about:blank")
    ui.kill()
    run = Run(ui.runs / "long")
    step = run.status["step"]
    until(lambda: run.status["step"] > step + 5)
    ui.start()
    visitor.reload()
    visitor.tab("Runs")
    expect_state(visitor, "run-details", "running")
    visitor.press("Stop and save")
    expect_state(visitor, "run-details", "stopped")
    step = run.status["step"]
    assert (run.path / f"checkpoints/step-{step}").is_dir()

    visitor.press("Resume")
    until(lambda: points(visitor, "run-details") > step)
    os.kill(run.status["pid"], signal.SIGKILL)
    expect_state(visitor, "run-details", "failed")
    expect(visitor.at("run-details").get_by_role("alert")).to_contain_text("may have been killed")
    assert [line["step"] for line in run.metrics] == list(range(1, len(run.metrics) + 1))


def test_grpo_is_estimated_trained_and_inspected(ui, visitor):
    choose(visitor, "listed", output_dir="rl", max_steps=4, batch_size=4)
    expect(visitor.page.get_by_role("button", name="RLHF")).to_be_hidden()
    visitor.pick("train-stage", "grpo")
    expect(visitor.at("train-reward_funcs")).to_contain_text("accuracy")
    visitor.unfold("Rollout")
    visitor.fill("train", max_completion_length=8, num_generations=4)
    visitor.press("Estimate")
    expect(visitor.at("train-progress")).to_contain_text("No sampled group has any signal")
    expect(visitor.at("train-progress")).to_contain_text("Peak memory")
    assert not (ui.runs / "rl").exists()

    visitor.box("train-reward_funcs").fill("rewards.py:letters")
    visitor.box("train-reward_funcs").press("Enter")
    visitor.box("train-reward_funcs").blur()
    start(visitor, "finished")
    records = Run(ui.runs / "rl").read_log("completions.jsonl")

    visitor.tab("Rollouts")
    shown = visitor.at("rollouts")
    expect(shown).to_contain_text("Step 4 of 4")
    visitor.press("Earlier step")
    expect(shown).to_contain_text("Step 3 of 4")
    wanted = [f"advantage {r['advantage']:+.2f}" for r in records if r["step"] == 3]
    expect(shown.locator("article header")).to_contain_text(wanted)
    visitor.press("Follow this prompt")
    row = next(record["row"] for record in records if record["step"] == 3)
    expect(shown.locator(".group header").filter(has_text=f"Row {row}")).to_have_count(2)
    visitor.box("rollouts-search").fill("ONERROR")
    expect(shown.locator(".prompt .text")).to_have_text([MARKUP] * 2)


def test_the_command_and_the_yaml_give_the_same_run_as_the_button(ui, visitor, tuned):
    system = '-it\'s "$(touch hacked)"\n`two` lines'
    choose(visitor, output_dir="odd; name", max_steps=2, learning_rate=0.001)
    visitor.unfold("Advanced")
    visitor.fill("train", system=system, chat_template_kwargs='{"a": [1]}')
    visitor.box("train-shuffle").uncheck()
    expect(visitor.box("train-command")).to_have_value(re.compile("--shuffle false"))
    command = visitor.box("train-command").input_value()
    with visitor.page.expect_download() as saving:
        visitor.press("Save YAML")
    saving.value.save_as(saved := ui.folder / "saved.yaml")
    start(visitor, "finished")
    by_button = Run((ui.runs / "odd; name").rename(ui.runs / "by button"))

    shell = f'strop() {{ {shlex.quote(sys.executable)} -m strop "$@"; }}; {command}'
    subprocess.run(["sh", "-c", shell], check=True, cwd=ui.folder / "data")
    assert Run(ui.runs / "odd; name").config == by_button.config
    assert by_button.config["system"] == yaml.safe_load(saved.read_bytes())["system"] == system
    assert not list(ui.folder.rglob("hacked"))

    visitor.reload()
    visitor.page.locator("#load").locator("xpath=preceding-sibling::input[1]").set_input_files(
        saved
    )
    expect(visitor.box("train-command")).to_have_value(command)

    visitor.tab("Runs")
    visitor.page.locator('[data-action="show"][data-subject="by button"]').click()
    expect(visitor.at("run-details").locator("h3")).to_have_text("by button")
    visitor.page.locator('[data-action="compare"][data-subject="tuned"]').click()
    differing = visitor.at("run-details").locator("tr", has_text="learning_rate")
    expect(differing.locator("td")).to_have_text(["learning_rate", "0.001", "0.03"])
    expect(visitor.page.locator('#run-details [data-metric="loss"] polyline.smooth')).to_have_count(
        2
    )


def test_mistakes_are_shown_where_they_are(ui, visitor, tmp_path):
    visitor.pick("train-stage", "dpo")
    visitor.box("train-dataset").click()
    expect(visitor.page.get_by_role("option")).to_have_text(["✓ pairs.jsonl"])
    visitor.box("train-dataset").blur()
    visitor.pick("train-stage", "sft")
    visitor.fill("train", learning_rate=MARKUP, output_dir=tmp_path)
    expect(visitor.at("train-learning_rate")).to_contain_text("should be a valid number")
    expect(visitor.at("train-output_dir")).to_contain_text("outside the folder of runs")
    visitor.press("Start")
    expect(visitor.at("train-model")).to_contain_text("is required")

    visitor.pick("train-model", "tiny")
    visitor.fill("train", learning_rate="", output_dir="doomed")
    upload = visitor.page.locator("#upload").locator("xpath=preceding-sibling::input[1]")
    upload.set_input_files(ui.folder / "data/rewards.py")
    expect(visitor.at("train-notes")).to_contain_text("Can't read rewards.py")
    upload.set_input_files(ui.folder / "data/bad.jsonl")
    expect(visitor.at("train-dataset")).to_contain_text("-bad.jsonl")
    expect(visitor.page.locator(".at-fault")).to_have_count(0)
    start(visitor, "failed")
    expect(visitor.at("train-progress").get_by_role("alert")).to_contain_text("bad.jsonl, line 3")


def test_rollout_options_follow_the_mode_and_reward_models_come_from_runs(ui, visitor, tuned):
    model = ui.folder / "models/tiny"
    strop.train(stage="rm", model=model, dataset=PAIRS, output_dir=ui.runs / "judge")
    visitor.pick("train-stage", "ppo")
    visitor.unfold("RLHF")
    visitor.box("train-reward_model").click()
    expect(visitor.page.get_by_role("option")).to_have_text(["✓ judge"])
    visitor.box("train-reward_model").blur()
    visitor.unfold("Rollout")
    visitor.pick("train-infer_backend", "vllm")
    expect(visitor.at("train-vllm_gpu_memory_utilization")).to_be_visible()
    expect(visitor.at("train-vllm_server_port")).to_be_hidden()
    visitor.pick("train-vllm_mode", "server")
    expect(visitor.at("train-vllm_server_port")).to_be_visible()
    expect(visitor.at("train-vllm_gpu_memory_utilization")).to_be_hidden()


def test_chat_evaluate_and_export(ui, visitor, tuned):
    visitor.tab("Chat")
    visitor.pick("chat-model", "tuned")
    visitor.press("Load")
    expect_state(visitor, "chat-servers", "running")
    visitor.at("chat-length").locator("input").first.fill("12")
    visitor.box("chat-message").fill(MARKUP)
    visitor.press("Send")
    answers = []
    for side, model in ("base", ui.folder / "models/tiny"), ("tuned", tuned.path):
        prompt = [{"role": "user", "content": MARKUP}]
        [[completion]] = strop.load(model).generate([prompt], temperature=0, max_new_tokens=12)
        turns = visitor.page.locator(f'[data-side="{side}"] .text')
        expect(turns).to_have_text([MARKUP, completion.text.replace("\0", "")])
        answers.append(completion.text)
    assert answers[0] != answers[1]
    visitor.press("Unload")
    expect(visitor.at("chat-servers")).to_contain_text("Load a run")

    visitor.tab("Evaluate")
    visitor.pick("eval-model", "tuned")
    visitor.at("eval-start").click()
    expect_state(visitor, "evaluations", "finished")
    (report,) = ui.runs.glob("evaluations/*/report.json")
    value = json.loads(report.read_bytes())["metrics"]["perplexity"]["value"]
    expect(visitor.at("evaluations").locator("td strong").first).to_have_text(f"{value:.4g}")
    expect(visitor.at("evaluations").locator(".group")).to_have_count(4)

    visitor.tab("Export")
    visitor.pick("export-model", "tuned")
    visitor.at("export-start").click()
    expect(visitor.at("exports").locator("table")).to_contain_text("model.safetensors")
    (export,) = (ui.runs / "exports").iterdir()
    assert AutoModelForCausalLM.from_pretrained(export).config.model_type == "llama"


@pytest.mark.parametrize(
    ("command", "title"), [("serve", "OpenAI-compatible server"), ("rollout", "Rollout server")]
)
def test_a_server_is_started_and_stopped(visitor, command, title):
    visitor.tab("Serve")
    visitor.tab(title)
    visitor.pick(f"{command}-model", "tiny")
    visitor.fill(command, port=0)
    visitor.at(f"{command}-start").click()
    address = visitor.at("servers").locator(".en code").first.inner_text()
    health = f"{address.removesuffix('/v1')}/health"
    assert httpx.get(health, trust_env=False).is_success
    visitor.press("Stop", within="servers")
    expect_state(visitor, "servers", "stopped")
    with pytest.raises(httpx.ConnectError):
        httpx.get(health, trust_env=False)


def test_the_language_is_switched_live_and_remembered(visitor, tuned):
    visitor.fill("train", max_steps=7)
    visitor.pick("train-stage", "grpo")
    visitor.page.get_by_text("中文").click()
    for title in "Runs", "Rollouts", "Chat", "Evaluate", "Export", "Serve", "Train":
        visitor.tab(CHINESE[title])
        panel = visitor.at(f"tab-{title.lower()}")
        expect(panel.locator(".board .zh").filter(visible=True).first).to_be_visible()
        if panel.locator("button.label-wrap").count():
            visitor.unfold(CHINESE["Advanced"])
        lines = {line.strip() for line in panel.inner_text().splitlines()}
        english = {text.replace("`", "") for text, chinese in CHINESE.items() if text != chinese}
        assert lines & english == set()
    expect(visitor.box("train-max_steps")).to_have_value("7")
    visitor.reload()
    expect(visitor.at("train-start")).to_have_text(CHINESE["Start"])
