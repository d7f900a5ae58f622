import json
import socket
from dataclasses import fields

import pytest
import torch

import strop
from strop import StropError
from strop.cli import main
from strop.training import Estimate
from strop.training.dry_run import gauge, rehearsal, training
from support import chat, sums, write_rows

RL = {"stage": "grpo", "num_generations": 4, "max_completion_length": 6}
PAIRS = [{"prompt": row["question"], "chosen": row["answer"], "rejected": "No"} for row in sums(7)]
VERDICTS = [
    {"prompt": row["question"], "completion": row["answer"], "label": i % 2 == 0}
    for i, row in enumerate(sums(7))
]


def by_position(completions, **_):
    return [float(index % 3) for index in range(len(completions))]


def constant(completions, **_):
    return [1.0] * len(completions)


def by_row(completions, solution, **_):
    return [float(answer) for answer in solution]


def fails_on_samples(completions, solution, **_):
    return [1 / (text == answer) for text, answer in zip(completions, solution, strict=True)]


@pytest.fixture
def train(llama, tmp_path):
    defaults = {"dataset": sums(7), "dtype": "float32", "device": "cpu", "batch_size": 3}
    return lambda **options: strop.train(
        **defaults | {"model": llama, "output_dir": tmp_path / "run"} | options
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 5, "val_dataset": sums(9)[7:], "eval_metrics": constant},
        {"packing": True, "max_length": 120, "num_train_epochs": 1.5, "tuner_type": "full"},
        {"stage": "dpo", "dataset": PAIRS, "max_steps": 2},
        {"stage": "rm", "dataset": PAIRS},
        {"stage": "kto", "dataset": VERDICTS},
    ],
)
def test_counts_are_those_of_the_real_run(train, tmp_path, options):
    found = train(dry_run=True, **options)
    assert not list(tmp_path.iterdir())
    run = train(**options)
    assert (found.rows, found.steps) == (7, len(run.metrics))
    assert found.tokens == sum(step["tokens"] for step in run.metrics)
    assert (found.device, found.dtype, found.groups) == ("cpu", "float32", [])
    assert (found.has_signal, found.notes) == (None, [])
    assert 0 < found.peak_bytes < found.available_bytes
    assert "dry_run" not in run.config


def test_groups_are_those_of_the_first_step(train):
    options = RL | {"reward_funcs": by_position, "beta": 0.1, "batch_size": 7, "num_iterations": 2}
    found, run = train(dry_run=True, **options), train(**options)
    assert [{"step": 1} | record for record in found.groups] == run.read_log("completions.jsonl")
    assert found.tokens == sum(step["tokens"] for step in run.metrics)
    assert found.has_signal is True


@pytest.mark.parametrize(
    ("options", "has_signal"),
    [
        ({"reward_funcs": by_row}, False),  # rows differ, but no group does
        ({"reward_funcs": by_row, "stage": "ppo", "num_generations": 1}, True),
        ({"reward_funcs": constant, "stage": "ppo", "num_generations": 1}, False),
        (
            {"reward_funcs": by_position, "min_new_tokens": 6, "mask_truncated_completions": True},
            False,
        ),
    ],
)
def test_it_warns_without_signal(train, options, has_signal):
    found = train(dry_run=True, val_dataset=sums(9)[7:], **RL | options)
    assert found.has_signal is has_signal
    assert found.notes[0].startswith("No sampled group has any signal") is not has_signal


def test_it_finds_the_mistakes_of_a_real_start(train, tmp_path):
    (tmp_path / "file").touch()
    for options, cause in [
        ({"dataset": [*sums(2), {"messages": 3}]}, "lists all bad rows"),
        (RL | {"reward_funcs": fails_on_samples}, "ZeroDivisionError"),
        ({"val_size": 2, "metric_for_best_model": "los"}, "Did you mean 'loss'"),
        ({"output_dir": tmp_path / "file" / "run"}, "file is not a folder"),
    ]:
        with pytest.raises(StropError, match=cause):
            train(dry_run=True, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_an_earlier_run_is_left_as_it_is(train, tmp_path):
    def stops(completions, trainer_state, **_):
        return [1 / (2 - trainer_state.global_step)] * len(completions)

    with pytest.raises(StropError, match="ZeroDivisionError"):
        train(reward_funcs=stops, **RL)
    before, options = contents(tmp_path), RL | {"reward_funcs": by_position, "dry_run": True}
    with pytest.raises(StropError, match="already holds"):
        train(**options)
    with pytest.raises(StropError, match="rows are not those"):
        train(resume=True, dataset=sums(8), **options)
    assert "after step 2." in train(resume=True, **options).notes[-1]
    assert train(overwrite_output_dir=True, **options).steps == 3
    assert contents(tmp_path) == before


def test_servers_ranks_and_trackers_are_not_started(train, monkeypatch):
    monkeypatch.setattr("strop.training.assembly.Trackers", None)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        apart = {"vllm_mode": "server", "vllm_server_port": port, "async_generate": True}
        ranks = {"nproc": 2, "fsdp": True, "ray_address": f"127.0.0.1:{port}"}
        found = train(dry_run=True, reward_funcs=by_position, **RL | apart | ranks)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert len(found.groups) == 7 * 4
    for words in ("assume 2 ranks", "not sharded", "Ray was not", "rollout server was left alone"):
        assert words in " ".join(found.notes)


def test_it_says_when_the_run_would_not_fit(train, monkeypatch):
    monkeypatch.setattr(gauge, "free_memory", lambda _: 10**6)
    found = train(dry_run=True, nproc=2)
    assert found.peak_bytes > 1.9 * found.available_bytes  # each rank is a process like this one
    assert found.notes[0].startswith("The run may not fit")


def test_what_is_too_large_to_try_is_added(train, monkeypatch):
    monkeypatch.setattr(gauge.Gauge, "held", lambda _: 0)
    options = {"dataset": [{"messages": chat("Q", "a" * 300)}], "tuner_type": "full"}
    assert train(dry_run=True, **options).peak_bytes == 0
    monkeypatch.setattr(training, "free_memory", lambda _: 1)
    found = train(dry_run=True, **options)
    weights = 260 * 64 + 64 + 2 * (64 * (64 + 32 + 32 + 64) + 3 * 64 * 96 + 2 * 64)
    untried_tokens, each = found.tokens - 16, 2 * (7 * 64 + 2 * 96) * 4
    assert found.peak_bytes == pytest.approx(8 * weights + untried_tokens * each, abs=each)


def test_the_cache_counts_as_far_as_it_is_written(train, monkeypatch):
    monkeypatch.setattr(gauge.Gauge, "held", lambda _: 0)
    monkeypatch.setitem(rehearsal.LONGEST_COMPLETION, "cpu", 4)
    options = RL | {"reward_funcs": by_position, "max_completion_length": 200, "dry_run": True}
    each = 2 * 2 * (16 + 32) * 4  # layers, heads, a key and a padded value, bytes
    found = train(kv_cache_tokens=100_000, **options)
    assert 3 * 4 * 150 * each < found.peak_bytes < 3 * 4 * 250 * each
    assert "cut at 4 tokens" in found.notes[0]
    assert train(kv_cache_tokens=512, **options).peak_bytes == 512 * each
    with pytest.raises(StropError, match="the KV cache holds 128"):
        train(kv_cache_tokens=128, **options)


def test_time_grows_with_the_steps(train, monkeypatch):
    ticks = iter(range(10**9))
    monkeypatch.setattr(training.TrainingTrial, "_now", lambda _: next(ticks))
    # A trial of the whole batch takes a tick each to prepare, train and update.
    assert train(dry_run=True, batch_size=7, max_steps=50).seconds == pytest.approx(150)


def test_the_gauge_reads_cuda_s_own_counters(monkeypatch):
    counters = {"memory_allocated": 5, "max_memory_allocated": 30, "reset_peak_memory_stats": None}
    for name, value in counters.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    monkeypatch.setattr(gauge, "free_memory", lambda _: 100)
    with gauge.Gauge(torch.device("cuda")) as watching:
        assert (watching.peak(), watching.available) == (30, 105)


def test_the_command(llama, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loud.py").write_text(
        "import os\nprint('imported')\n"
        "def reward(completions, **_):\n"
        "    os.write(1, b'scoring')\n    return [0.5] * len(completions)\n"
    )
    (tmp_path / "run.yaml").write_text(json.dumps(RL | {"dry_run": True, "model": llama}))
    rows = write_rows(tmp_path / "rows.jsonl", sums(2))
    command = ["train", "run.yaml", "--dataset", rows, "--reward_funcs", "loud.py:reward"]
    assert main([*command, "--json"]) == 0
    out, err = capfd.readouterr()
    found = json.loads(out)
    assert list(found) == [field.name for field in fields(Estimate)]
    assert [record["rewards"] for record in found["groups"]] == [{"reward": 0.5}] * 8
    assert "imported" in err
    assert main([*command, "--dry-run"]) == 0
    out = capfd.readouterr().out
    for words in ("What is 1 + 7?", "Rows    2", f"about {found['tokens']}", "any signal"):
        assert words in out
    assert main([*command, "--dry_run", "false", "--json"]) == 2
    assert "Add --dry_run" in capfd.readouterr().err
    assert not (tmp_path / "runs").exists()
