import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import strop
from strop.cli import main
from strop.errors import Stopped
from strop.kernels.layouts import PAGE
from strop.model.weights import TrainableWeights
from strop.runs.folder import Run
from strop.runs.resuming import parse_training
from strop.training import checkpoints as saving
from strop.training.optimizer import Optimizer
from support import sums, write_rows

PAIRS = [{"prompt": f"Q{i}", "chosen": f"good {i}", "rejected": f"bad {i}"} for i in range(7)]
RL = {
    "dataset": sums(7),
    "reward_funcs": "length_of",
    "max_completion_length": 6,
    "num_generations": 3,
}
RL |= {"steps_per_generation": 2, "num_iterations": 2, "top_k": 50}  # so rollouts are left over
SETTINGS = {
    "pt": {
        "stage": "pt",
        "dataset": [{"text": "word " * i} for i in range(1, 8)],
        "dtype": "bfloat16",
    },
    "sft": {"dataset": sums(7), "tuner_type": "full", "dtype": "bfloat16"},
    "noisy": {"dataset": sums(7), "lora_dropout": 0.1, "neftune_noise_alpha": 5},
    "classes": {
        "task_type": "seq_cls",
        "dataset": [{"text": f"n{i}", "label": i % 2} for i in range(7)],
    },
    "rm": {"stage": "rm", "dataset": PAIRS, "dtype": "float16"},
    "dpo": {"stage": "dpo", "dataset": PAIRS, "load_best_model_at_end": True},
    "kto": {"stage": "kto", "dataset": PAIRS},
    "ppo": {"stage": "ppo", "target_kl": 1, **RL},
    "grpo": {"stage": "grpo", "beta": 0.1, "dynamic_sample": True, **RL},
}


def length_of(completions):
    return [len(text) + sum(map(ord, text)) % 3 for text in completions]


def options_for(model, folder, task="sft", **options):
    settings = {"dtype": "float32", "batch_size": 2, "max_steps": 9, "learning_rate": 3e-3}
    settings |= {"val_size": 2, "eval_steps": 2, "save_steps": 3} | SETTINGS[task] | options
    if settings.get("reward_funcs") == "length_of":
        settings["reward_funcs"] = f"{__file__}:length_of"
    return settings | {"model": model, "output_dir": str(folder)}


def outcome(run):
    """All that a run leaves, less the times."""
    logs = [run.read_log(f"{name}.jsonl") for name in ("metrics", "validation", "completions")]
    logs = [[{k: v for k, v in r.items() if "seconds" not in k} for r in log] for log in logs]
    return (
        logs,
        {path.name: path.read_bytes() for path in (run.path / "final").glob("*.safetensors")},
    )


def signal_in_step(patch, step, *numbers):
    calls, update = iter(range(1, 100)), Optimizer.step

    def signalling(*arguments):
        for number in numbers if next(calls) == step else ():
            os.kill(os.getpid(), number)
        return update(*arguments)

    patch.setattr(Optimizer, "step", signalling)


def train_until_killed(options):
    signal_in_step(pytest.MonkeyPatch(), 6, signal.SIGKILL)
    strop.train(**options)


def train_until_killed_while_saving(options):
    save_file = saving.save_file

    def half_saving(tensors, path):
        save_file(tensors, path)
        if "step-6" in path.parent.name:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    pytest.MonkeyPatch().setattr(saving, "save_file", half_saving)
    strop.train(**options)


def exit_code(processes, function, options):
    program = f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}](options)"
    job = processes.Process(target=exec, args=(program, {"options": options}))
    job.start()
    job.join()
    return job.exitcode


@pytest.fixture(scope="module")
def processes():
    context = multiprocessing.get_context("forkserver")  # so that torch is imported once
    context.set_forkserver_preload(
        ["strop", "strop.training.assembly", "strop.kernels.cpu", "peft"]
    )
    return context


@pytest.mark.parametrize("task", SETTINGS)
def test_a_killed_and_resumed_run_is_bit_identical(llama, tmp_path, processes, task):
    options = options_for(llama, tmp_path / "killed", task)
    assert exit_code(processes, train_until_killed, options) == -signal.SIGKILL
    assert Run(tmp_path / "killed").status["step"] == 5
    resumed = strop.train(output_dir=tmp_path / "killed", resume=True)
    assert outcome(resumed) == outcome(strop.train(**options_for(llama, tmp_path / "alone", task)))


def test_a_half_written_checkpoint_is_ignored(llama, tmp_path, processes, capsys):
    options, saved = options_for(llama, tmp_path / "killed"), tmp_path / "killed/checkpoints"
    assert exit_code(processes, train_until_killed_while_saving, options) == -signal.SIGKILL
    assert {path.name for path in saved.iterdir()} == {"step-3", ".step-6.partial"}
    resumed = strop.train(output_dir=tmp_path / "killed", resume=True)
    assert "Resuming after step 3." in capsys.readouterr().err
    assert {path.name for path in saved.iterdir()} == {"step-3", "step-6", "step-9"}
    assert outcome(resumed) == outcome(strop.train(**options_for(llama, tmp_path / "alone")))


@pytest.mark.parametrize(("yes", "no"), [(True, False), ("true", "false")])
def test_only_a_true_resume_reads_the_folders_config(tmp_path, yes, no):
    (tmp_path / "config.yaml").write_text("model: m\ndataset: d")
    assert parse_training({"output_dir": tmp_path, "resume": yes}, None).model == "m"
    with pytest.raises(strop.StropError, match="'model' is required"):
        parse_training({"output_dir": tmp_path, "resume": no}, None)


@pytest.mark.parametrize(
    ("signals", "saved"),
    [([signal.SIGINT], 5), ([signal.SIGTERM] * 2, 5), ([signal.SIGINT] * 2, 3)],
)
def test_a_signal_saves_the_step(llama, tmp_path, monkeypatch, signals, saved):
    options = options_for(llama, tmp_path / "stopped")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_in_step(patch, 5, *signals)
        strop.train(**options)
    assert Run(tmp_path / "stopped").status["state"] == "stopped"
    assert strop.load(tmp_path / f"stopped/checkpoints/step-{saved}").model
    resumed = strop.train(**options, resume=True)
    assert outcome(resumed) == outcome(strop.train(**options_for(llama, tmp_path / "alone")))


def test_the_command_ends_on_sigterm_with_a_checkpoint(llama, tmp_path, capsys):
    data, folder = write_rows(tmp_path / "rows.jsonl", sums(4)), tmp_path / "run"
    flags = ["--model", llama, "--dataset", data, "--max_steps", "100000", "--output_dir", folder]
    with subprocess.Popen(
        [sys.executable, "-m", "strop", "train", *flags], stderr=subprocess.PIPE
    ) as job:
        while not (folder / "metrics.jsonl").exists() and job.poll() is None:
            time.sleep(0.05)
        assert main(["train", "--resume", "--output_dir", str(folder)]) == 2
        job.terminate()
        assert b"--resume" in job.stderr.read()
    assert "still going" in capsys.readouterr().err
    assert job.returncode == 143
    assert (folder / f"checkpoints/step-{Run(folder).status['step']}/trainer.json").exists()


def test_a_reward_that_raises_loses_nothing(llama, tmp_path):
    def broken(completions, trainer_state):
        return [1 / (trainer_state.global_step != 4) * value for value in length_of(completions)]

    broken.__name__ = "length_of"
    options = options_for(llama, tmp_path / "mended", "grpo", save_steps=None)
    with pytest.raises(strop.StropError, match="ZeroDivisionError"):
        strop.train(**options | {"reward_funcs": broken})
    assert [path.name for path in (tmp_path / "mended/checkpoints").iterdir()] == ["step-4"]
    resumed = strop.train(**options, resume=True)
    assert outcome(resumed) == outcome(strop.train(**options | {"output_dir": tmp_path / "alone"}))


@pytest.fixture
def stopped(llama, tmp_path, monkeypatch):
    options = options_for(llama, tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_in_step(patch, 4, signal.SIGINT)
        strop.train(**options)
    return options | {"resume": True}


def test_a_resumed_run_keeps_its_options_and_rows(stopped, tmp_path):
    before = Run(tmp_path / "run").metrics
    with pytest.raises(strop.StropError, match="started with batch_size 2"):
        strop.train(**stopped | {"batch_size": 3})
    with pytest.raises(strop.StropError, match="not those that the run started with"):
        strop.train(**stopped | {"dataset": sums(8)[1:]})
    assert Run(tmp_path / "run").metrics == before
    run = strop.train(output_dir=tmp_path / "run", resume=True)
    assert strop.train(**stopped).metrics == run.metrics
    assert run.metrics[:4] == before


def test_only_whole_checkpoints_count(stopped, tmp_path):
    checkpoints = tmp_path / "run/checkpoints"
    assert {path.suffix for path in checkpoints.glob("*/*")} <= {".json", ".safetensors", ".jinja"}
    (checkpoints / ".step-6.partial").mkdir()
    facts = json.loads((path := checkpoints / "step-4/trainer.json").read_text())
    path.write_text(json.dumps(facts | {"format_version": 99}))
    with pytest.raises(strop.StropError, match="newer Strop"):
        strop.train(**stopped)
    (checkpoints / "step-4").rename(tmp_path / "away")
    run = strop.train(**stopped, save_total_limit=2)
    assert [step["step"] for step in run.metrics] == list(range(1, 10))
    assert {path.name for path in checkpoints.iterdir()} == {"step-6", "step-9"}


def test_the_starting_model_and_the_solutions_must_be_the_same(llama, tmp_path, monkeypatch):
    start = {"model": llama, "dataset": sums(4), "output_dir": tmp_path / "sft"}
    options = options_for(strop.train(**start), tmp_path / "run", "grpo", resume=True)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_in_step(patch, 1, signal.SIGINT)
        strop.train(**options)
    with pytest.raises(strop.StropError, match="The rows are not"):
        strop.train(**options | {"dataset": [row | {"answer": "9"} for row in sums(7)]})
    strop.train(**start, overwrite_output_dir=True, seed=1)
    with pytest.raises(strop.StropError, match="The models are not"):
        strop.train(**options)


def test_a_reward_with_state_is_asked_for_again_also_in_a_moved_folder(
    llama, tmp_path, monkeypatch
):
    reward = functools.partial(length_of)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_in_step(patch, 1, signal.SIGINT)
        strop.train(**options_for(llama, tmp_path / "run", "grpo", reward_funcs=reward))
    folder = (tmp_path / "run").rename(tmp_path / "moved")
    with pytest.raises(strop.StropError, match="Pass it again"):
        strop.train(output_dir=folder, resume=True)
    assert len(strop.train(output_dir=folder, resume=True, reward_funcs=reward).metrics) == 9


def test_a_script_that_trains_is_not_run_for_its_reward(llama, tmp_path):
    (tmp_path / "script.py").write_text("import strop\nstrop.train(model='m', dataset='d')")
    with pytest.raises(strop.StropError, match="starts a run of its own"):
        strop.train(
            **options_for(llama, tmp_path / "run", "grpo", reward_funcs=f"{tmp_path}/script.py:f")
        )


def test_a_mistake_before_the_first_step_can_be_mended(llama, tmp_path):
    options = {"model": llama, "dataset": sums(2), "output_dir": tmp_path, "resume": True}
    with pytest.raises(strop.StropError, match="qproj"):
        strop.train(**options, lora_target="qproj")
    assert strop.train(**options, lora_target="q_proj").status["state"] == "finished"


def test_half_swapped_weights_are_never_saved(llama, tmp_path, monkeypatch):
    exchange = TrainableWeights._exchange

    def interrupted(weights, snapshot):
        exchange(weights, snapshot)
        if (tmp_path / "metrics.jsonl").exists():
            raise KeyboardInterrupt

    monkeypatch.setattr(TrainableWeights, "_exchange", interrupted)
    with pytest.raises(KeyboardInterrupt):
        strop.train(**options_for(llama, tmp_path, "kto"))
    assert not (tmp_path / "checkpoints").exists()


def test_weights_that_are_half_moved_back_are_not_saved(llama, tmp_path, monkeypatch):
    resize, calls = torch.UntypedStorage.resize_, iter(range(10**6))

    def failing(storage, size):
        if size and next(calls) == 100:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return resize(storage, size)

    monkeypatch.setattr(torch.UntypedStorage, "resize_", failing)
    options = options_for(llama, tmp_path, "grpo", offload_optimizer=True, save_steps=100)
    with pytest.raises(strop.StropError, match=r"out of memory\. Lower micro_batch_tokens"):
        strop.train(**options)
    assert Run(tmp_path).metrics and not (tmp_path / "checkpoints").exists()


def test_the_recorded_cache_leaves_room_for_the_optimizer(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("strop.engine.builtin.free_memory", lambda _: 2_000_000)
    sizes = {}
    for offloads in False, True:
        settings = {"tuner_type": "full", "max_steps": 1, "offload_optimizer": offloads}
        run = strop.train(**options_for(llama, tmp_path / str(offloads), "grpo", **settings))
        sizes[offloads] = run.config["kv_cache_tokens"]
    moments, without_reference = 8 * 78_400, 2_000_000 - 4 * 78_400
    assert sizes[False] == pytest.approx(sizes[True] * (1 - moments / without_reference), abs=PAGE)
