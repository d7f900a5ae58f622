"""Starting and ending ranks, as users do."""

import signal
import socket
import subprocess
import sys

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rank_jobs
import strop
from isolation import isolated
from rank_jobs import assert_same_run, steps_done
from rollout_servers import is_gone, until
from strop.data.sample import Sampled, make_sample
from strop.errors import StropError
from strop.options import TrainOptions, parse_options
from strop.ranks import balance
from strop.ranks.joining import Seat, joined
from strop.ranks.spawning import run_on_ranks
from strop.runs.checkpoints import saved_steps
from strop.runs.folder import Run
from strop.stream import divide
from support import sums, write_rows, write_tiny_model

SETTINGS = {"dtype": "float32", "batch_size": 3, "learning_rate": 3e-3, "adam_epsilon": 1e-4}
RL = SETTINGS | {"stage": "grpo", "num_generations": 3, "max_completion_length": 6, "max_steps": 4}


def command(model, folder, **options):
    options |= {"dataset": write_rows(folder / "rows.jsonl", sums(7)), "model": model}
    flags = [f"--{name}={value}" for name, value in (SETTINGS | options).items()]
    return ["-m", "strop", "train", *flags]


@given(st.lists(st.integers(1, 100)), st.integers(1, 5))
def test_parts_differ_by_no_more_than_one_item(costs, count):
    parts = balance(costs, count)
    assert sorted(index for part in parts for index in part) == list(range(len(costs)))
    loads = [sum(costs[index] for index in part) for part in parts]
    assert max(loads) - min(loads) <= max(costs, default=0)


def test_ranks_get_equal_tokens_and_whole_groups():
    lengths = {0: [40, 40], 1: [10] * 4, 2: [20, 20]}
    samples = []
    for row, own in lengths.items():
        for length in own:
            samples.append(make_sample(row, [len(samples)] * length, [(1, length)]))
            samples[-1].sampled = Sampled(None, None, None)
    assert [{sample.row for sample in part} for part in divide(samples, 2)] == [{0}, {1, 2}]


def test_other_tools_count_rows_per_rank_and_name_sharding_otherwise():
    given = {"model": "m", "dataset": "d", "per_device_train_batch_size": 2, "nproc": 4}
    options = parse_options(TrainOptions, given | {"deepspeed": "examples/ds_z3_config.json"})
    assert (options.batch_size, options.fsdp) == (8, True)
    assert parse_options(TrainOptions, given | {"deepspeed": "zero2"}).fsdp is None
    assert parse_options(TrainOptions, given | {"fsdp": "full_shard auto_wrap"}).fsdp is True


@pytest.mark.slow
def test_torchrun(llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    job = [sys.executable, *launch, "--master-addr=127.0.0.1", *command(llama, tmp_path)]
    result = subprocess.run(isolated(job), cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("on 2 cpu ranks under DDP") == 1
    [folder] = (tmp_path / "runs").iterdir()
    alone = strop.train(model=llama, dataset=sums(7), output_dir=tmp_path / "alone", **SETTINGS)
    assert_same_run(Run(folder), alone)


@pytest.mark.slow
def test_a_killed_rank_ends_the_run_with_a_checkpoint_and_its_cause(llama, tmp_path):
    options = RL | {"model": llama, "dataset": sums(7), "output_dir": tmp_path / "run"}
    with pytest.raises(StropError, match="Rank 1 was killed"):
        strop.train(nproc=2, reward_funcs=rank_jobs.dying, **options)
    run = Run(tmp_path / "run")
    assert run.status["state"] == "failed" and "Rank 1 was killed" in run.status["error"]
    assert saved_steps(run.path) == [2]

    options["reward_funcs"] = lambda completions: rank_jobs.checksum(completions)
    resumed = strop.train(resume=True, **options)
    assert resumed.config["nproc"] == 2
    assert_same_run(resumed, strop.train(**options | {"output_dir": tmp_path / "alone"}))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_rank_outlives_the_command(llama, tmp_path, number):
    folder = tmp_path / "run"
    job = command(llama, tmp_path, nproc=2, fsdp=True, max_steps=10**5, output_dir=folder)
    with subprocess.Popen([sys.executable, *job], stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: steps_done(folder) > 1)
            ranks = psutil.Process(process.pid).children(recursive=True)
            addresses = {c.laddr.ip for rank in ranks for c in rank.net_connections()}
            for rank in ranks if number == signal.SIGTERM else ():  # as a scheduler does
                rank.terminate()
        finally:
            process.send_signal(number)
        said = process.communicate(timeout=60)[1]  # the pipe closes when the last rank ends
    assert len(ranks) == 2 and addresses == {"127.0.0.1"} and "Traceback" not in said
    until(lambda: all(map(is_gone, ranks)), seconds=10)
    if number == signal.SIGTERM:
        assert (process.returncode, Run(folder).status["state"]) == (143, "stopped")
        assert saved_steps(folder) == [steps_done(folder)]


@pytest.mark.slow
def test_sharded_ranks_load_in_turns_and_keep_only_their_share(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
    model = write_tiny_model(tmp_path, "llama", **sizes)
    found = run_on_ranks(lambda ranks: rank_jobs.loading_facts(model, ranks), 2, "cpu", 300)
    (whole, first_held, first_span), (_, second_held, second_span) = found
    assert first_held == second_held == pytest.approx(whole / 2, rel=0.01)
    assert first_span[1] < second_span[0]


def test_a_device_that_ranks_would_share_is_refused():
    with pytest.raises(StropError, match="can't share"), joined(Seat(0, 2, 0, 2), "cuda:0", 1):
        pass
    assert not torch.distributed.is_initialized()
