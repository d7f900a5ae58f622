"""Several ranks write the file that one process does."""

import json
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import infer_jobs
import strop
from isolation import isolated
from rollout_servers import is_gone, until
from strop import StropError
from strop.cli import main
from strop.inference import parallel
from strop.inference.relay import owner
from strop.options.inference import InferOptions
from strop.ranks import Ranks
from strop.ranks.spawning import run_on_ranks
from support import sums, write_rows

QUICK = {"max_new_tokens": 6, "dtype": "float32"}
ON_LOOPBACK = ["--master_addr", "127.0.0.1", "--nproc_per_node", "2"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(verb, model, rows):
    data = write_rows(Path("rows.jsonl"), rows)
    quick = ["--max_new_tokens", "6", "--dtype", "float32"]
    return [verb, "--model", str(model), "--dataset", str(data), *quick]


def assert_same_lines(found, expected):
    """Numbers may differ by the rounding of another batch."""

    def split(path):
        numbers = []
        text = Path(path).read_text().splitlines()
        return [
            json.loads(t, parse_float=lambda n: numbers.append(float(n))) for t in text
        ], numbers

    (lines, numbers), (wanted_lines, wanted_numbers) = split(found), split(expected)
    assert lines == wanted_lines
    assert numbers == pytest.approx(wanted_numbers, rel=1e-5, abs=1e-5)


def test_two_ranks_write_the_same_file(llama):
    rows = [*sums(9), {"messages": "broken"}, *sums(11)]
    options = QUICK | {"model": llama, "dataset": rows, "n": 2, "max_batch_size": 3}
    options |= {"reward_funcs": lambda completions: list(map(len, completions))}
    one = strop.infer(**options, result_path="one.jsonl")
    two = strop.infer(**options, result_path="two.jsonl", nproc=2, write_batch_size=4)
    assert two.path.read_bytes() == one.path.read_bytes()
    assert (len(two), two.errors, two.metrics) == (21, 1, one.metrics)


def test_a_pipe_is_refused(llama):
    for job in strop.infer, strop.train:
        with pytest.raises(StropError, match="must be a file and not a pipe"):
            job(model=llama, dataset="/dev/stdin", nproc=2)


def test_rows_are_shared_evenly_whatever_their_rhythm():
    for size in 2, 3, 8:
        assert sorted(owner(i, size) for i in range(size, 2 * size)) == list(range(size))
        every_so_often = [owner(i, size) for i in range(0, 1000 * size, size)]
        assert max(map(every_so_often.count, range(size))) < 1300 / size


def test_each_rank_takes_gpus_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)

    def devices(size, **options):
        place = partial(parallel._on_own_device, lambda options, _: options.device)
        given = InferOptions(model="m", **options)
        return [place(given, Ranks(rank, size, rank, size)) for rank in range(size)]

    split = {"infer_backend": "vllm", "vllm_tensor_parallel_size": 2}
    assert devices(2) == devices(2, infer_backend="vllm") == ["cuda:0", "cuda:1"]
    assert devices(2, **split) == ["cuda:0", "cuda:2"]
    assert devices(2, device="cpu") == ["cpu", "cpu"]
    with pytest.raises(StropError, match="4 GPUs for 3 ranks that need 2 each"):
        devices(3, **split)


@pytest.mark.slow
def test_other_tasks_and_engines_and_the_relays_bounds(llama):
    pairs = [{"query": f"Q{i}", "document": "d" * i} for i in range(1, 8)]
    judge = strop.train(
        stage="rm",
        model=llama,
        dataset=[{"prompt": "Q", "chosen": "a", "rejected": "b"}],
        output_dir="rm",
    )
    cases = {
        "embedding": {"task_type": "embedding"},
        "scores": {"model": str(judge.path)},
        "reranker": {"task_type": "reranker", "model": str(judge.path), "dataset": pairs},
        "transformers": {"infer_backend": "transformers", "logprobs": True},
        "lone": {"dataset": sums(1)},
    }
    cases = {n: QUICK | {"model": llama, "dataset": sums(7)} | case for n, case in cases.items()}
    ahead, causes = run_on_ranks(partial(infer_jobs.run_all, cases), 2, "cpu", 120)
    for name, case in cases.items():
        assert_same_lines(f"{name}.jsonl", strop.infer(**case))
    assert 10 <= ahead <= 11  # lines of a tenth of the bound, while the first rank makes none
    assert causes == [["no room", "no room"], ["Rank 1 failed: 'bug'", "'bug'"], ["full", "full"]]


@pytest.mark.slow
def test_a_killed_job_leaves_no_rank_and_goes_on_with_any_number(llama):
    arguments = [*command("infer", llama, sums(600)), "--n", "2", "--max_batch_size", "2"]
    path = Path("killed.jsonl")

    def start(nproc):
        before = path.stat().st_size if path.exists() else 0
        flags = ["--result_path", path, "--nproc", str(nproc)]
        job = subprocess.Popen(
            [sys.executable, "-m", "strop", *arguments, *flags], stderr=subprocess.PIPE, text=True
        )
        until(lambda: path.exists() and path.stat().st_size > before + 1000)
        return job, psutil.Process(job.pid).children()

    job, ranks = start(2)
    job.kill()
    job.communicate()
    until(lambda: all(map(is_gone, ranks)))

    job, ranks = start(3)
    next(rank for rank in ranks if rank.cmdline()[-1].endswith("rank-2")).kill()
    assert job.communicate()[1].endswith("strop: Rank 2 was killed, perhaps for memory.\n")
    assert (job.returncode, len(ranks), all(map(is_gone, ranks))) == (2, 3, True)

    job, ranks = start(2)
    job.send_signal(signal.SIGINT)
    assert job.communicate()[1].endswith("rows already.\nstrop: stopped.\n")
    assert 0 < path.read_text().count("\n") < 600

    assert main([*arguments, "--result_path", str(path)]) == 0
    assert main([*arguments, "--result_path", "unbroken.jsonl"]) == 0
    assert path.read_bytes() == Path("unbroken.jsonl").read_bytes()


@pytest.mark.slow
def test_eval_under_torchrun_reports_once(llama, tiny):
    arguments = [*command("eval", llama, sums(9)), "--metric", "rouge", "perplexity", "--json"]
    arguments += ["--base_model", str(tiny("qwen2"))]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *ON_LOOPBACK, "-m", "strop", "--"]
    done = subprocess.run(
        isolated([*torchrun, *arguments, "--output_dir", "two"]), stdout=subprocess.PIPE, check=True
    )
    assert json.loads(done.stdout) == json.loads(Path("two/report.json").read_text())
    assert main([*arguments, "--output_dir", "one"]) == 0
    for name in "responses", "base_responses", "losses", "base_losses", "scores":
        assert_same_lines(f"two/{name}.jsonl", f"one/{name}.jsonl")
