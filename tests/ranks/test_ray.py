"""Runs on a real Ray cluster of two nodes."""

import json
import pickle
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import rank_jobs
import strop
from isolation import unshare
from rank_jobs import assert_same_run, steps_done
from ray_cluster import Cluster
from rollout_servers import is_gone, until
from strop import StropError
from strop.runs.checkpoints import saved_steps
from strop.runs.folder import Run
from support import sums, write_rows

PAIRS = [{"prompt": f"Q{i}", "chosen": "good" * i, "rejected": f"bad {i}"} for i in range(1, 8)]
COMMON = {"batch_size": 3, "max_steps": 4, "dtype": "float32"}
COMMON |= {"learning_rate": 3e-3, "adam_epsilon": 1e-4}
RL = {"stage": "grpo", "max_completion_length": 6, "num_generations": 3}
# At the steps in STROP_HOLD_AT, the first rank notes its process and waits until that is erased.
REWARDS = """
import os, pathlib, time, torch

def checksum(completions, trainer_state):
    step, seen = trainer_state.global_step, pathlib.Path(f"seen-{trainer_state.global_step}")
    if str(step) in os.environ.get("STROP_HOLD_AT", "") and torch.distributed.get_rank() == 0:
        if not seen.exists():
            seen.write_text(str(os.getpid()))
            while seen.read_text():
                time.sleep(0.05)
    return [sum(map(ord, text)) % 7 for text in completions]
"""


@pytest.fixture(scope="module")
def cluster():
    folder = tempfile.mkdtemp(prefix="ray-")  # pytest's are too long for Ray's sockets
    made = Cluster(folder)
    yield made
    made.close()
    litter = [path.name for path in made.home.iterdir() if "ray" in path.name]
    shutil.rmtree(folder, ignore_errors=True)
    assert litter == ["ray_bootstrap_config.yaml"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("rows.jsonl"), sums(7))
    Path("rewards.py").write_text(REWARDS)


@pytest.fixture
def grpo(llama):
    paths = {"dataset": "rows.jsonl", "reward_funcs": "rewards.py:checksum", "output_dir": "run"}
    return COMMON | RL | paths | {"model": str(llama), "tuner_type": "full", "reward_timeout": 600}


@pytest.fixture
def start(cluster):
    started = []

    def command(options, before=(), **variables):
        options = {"ray_address": cluster.address, "nproc": 2} | options
        flags = [word for name, value in options.items() for word in (f"--{name}", value)]
        train = [*before, sys.executable, "-m", "strop", "train", *flags]
        started.append(cluster.start(train, **variables))
        return started[-1]

    yield command
    for job in started:
        job.kill()


def held(job, step):
    """The first rank's process, once it waits at that step."""
    seen = Path(f"seen-{step}")
    until(lambda: job.poll() is not None or (seen.exists() and seen.read_text()))
    assert job.poll() is None, job.communicate()
    return psutil.Process(int(seen.read_text()))


def ranks_here():
    found = psutil.process_iter(["cmdline", "cwd"])
    here = [p for p in found if p.info["cwd"] == str(Path.cwd())]
    return [p for p in here if "strop.ranks.child" in (p.info["cmdline"] or ())]


def test_a_bad_address_and_a_missing_extra_are_named(grpo, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(StropError, match=f"Can't reach a Ray cluster at {address}: .*refused"):
            strop.train(**grpo, ray_address=address)
    for bad in "head", "ray://127.0.0.1:10001", "127.0.0.1:99999":
        with pytest.raises(StropError, match="host:port or auto"):
            strop.train(**grpo, ray_address=bad)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StropError, match=r"pip install '\.\[ray\]'"):
        strop.train(**grpo, ray_address="auto")
    assert not Path("run").exists()


@pytest.mark.slow
def test_sft_dpo_and_grpo_give_one_ranks_weights(cluster, llama):
    """Ray takes long to start, so one set of workers makes all the runs."""
    common = COMMON | {"model": str(llama), "dataset": "rows.jsonl"}
    cases = {
        "sft": common,
        "dpo": common | {"stage": "dpo", "dataset": PAIRS, "tuner_type": "full"},
        "grpo": common | RL | {"reward_funcs": rank_jobs.checksum},
    }
    runs = {
        (name, fsdp): case | {"fsdp": fsdp, "output_dir": f"{name}-{fsdp}"}
        for name, case in cases.items()
        for fsdp in (False, True)
    }
    Path("runs").write_bytes(pickle.dumps(runs))
    script = f"""
import json, pathlib, pickle, sys
sys.path.append({str(Path(rank_jobs.__file__).parent)!r})
from strop.options.scaling import RankOptions
from strop.ranks.ray_launch import run_on_ray

def work(ranks, is_restart):
    import rank_jobs
    outcomes = rank_jobs._train_all(pickle.loads(pathlib.Path("runs").read_bytes()), ranks)
    errors = [str(one) for one in outcomes.values() if isinstance(one, BaseException)]
    return errors, ranks.local_size

options = RankOptions(nproc=2, ray_address="auto")
print(json.dumps(run_on_ray(work, options, "auto", pathlib.Path("out"))))
"""
    out, err = cluster.start(
        [sys.executable, "-c", script], RAY_ADDRESS=cluster.address
    ).communicate()
    assert out and json.loads(out) == [[], 1], err  # each rank is alone on its host
    for name, case in cases.items():
        expected = strop.train(**case, output_dir=name)
        assert any(step["grad_norm"] for step in expected.metrics)
        for fsdp in False, True:
            run = Run(Path(f"{name}-{fsdp}"))
            assert run.config["fsdp"] == fsdp
            assert_same_run(run, expected)


@pytest.mark.slow
def test_a_run_survives_losing_a_worker_and_a_node(cluster, start, grpo):
    expected = strop.train(**grpo)
    options = grpo | {"fsdp": True, "save_steps": 1, "overwrite_output_dir": True}
    job = start(options, STROP_HOLD_AT="1 3")
    held(job, 1).parent().kill()
    held(job, 3)
    cluster.replace_node()
    out, err = job.communicate()
    assert (job.returncode, out) == (0, ""), err
    assert err.count("Ray has restarted") == 2
    assert "Resuming after step 1." in err and "Resuming after step 3." in err
    assert "(pid=" not in err and "INFO" not in err
    assert sorted(path.name for path in Path().glob("*run*")) == ["run", "run.old-1"]
    assert not list(Path().rglob(".strop-*"))
    assert Run(Path("run")).status["state"] == "finished"
    assert_same_run(Run(Path("run")), Run(expected.path.with_name("run.old-1")))
    assert not ranks_here()


@pytest.mark.slow
def test_a_signal_stops_with_a_checkpoint_and_a_killed_driver_leaves_no_rank(start, grpo):
    job = start(grpo, STROP_HOLD_AT="1")
    held(job, 1)
    job.send_signal(signal.SIGINT)
    assert any("Stopping after this step" in line for line in job.stderr)
    Path("seen-1").write_text("")
    assert "Step 2 is saved" in job.stderr.read()
    assert job.wait() == 128 + signal.SIGINT
    assert (Run(Path("run")).status["state"], saved_steps(Path("run"))) == ("stopped", [2])

    job = start({"resume": True, "output_dir": "run"}, STROP_HOLD_AT="3")
    worker = held(job, 3).parent()
    assert (steps_done("run"), len(ranks_here())) == (3, 3)  # with Ray's driver
    job.kill()
    until(lambda: not ranks_here() and is_gone(worker))


@pytest.mark.slow
def test_a_users_mistake_is_not_retried(cluster, grpo):
    script = f"""
import strop

def odd(completions, trainer_state):
    import torch
    if trainer_state.global_step == 1 and torch.distributed.get_rank() == 1:
        raise KeyError("odd row")
    return list(map(len, completions))

try:
    strop.train(**{grpo!r} | dict(reward_funcs=odd), nproc=2, ray_address={cluster.address!r})
except strop.StropError as error:
    print(error)
"""
    out, err = cluster.start([sys.executable, "-c", script]).communicate()
    assert "KeyError: 'odd row'" in out and out.count("\n") == 1, err
    assert "restarted" not in err and "Traceback" not in err
    status = Run(Path("run")).status
    assert (status["state"], status["error"]) == ("failed", out.strip())


@pytest.mark.slow
def test_too_few_devices_and_an_unshared_folder_are_named(start, grpo):
    assert start(grpo | {"nproc": 3}).communicate()[1] == (
        "strop: nproc 3 needs a CPU for each rank, and the Ray cluster has 2. "
        "Lower nproc, or add nodes.\n"
    )
    if not (apart := unshare("--mount")):
        pytest.skip("needs a mount namespace")
    Path("own").mkdir()
    before = [*apart, "sh", "-c", 'mount -t tmpfs tmpfs own && exec "$@"', "sh"]
    said = start(grpo | {"output_dir": "own/run"}, before).communicate()[1]
    assert f"does not see this machine's {Path.cwd() / 'own'}. All nodes must share" in said


@pytest.mark.slow
def test_gpus_are_taken_and_neither_restarts_nor_waiting_go_on_for_ever(cluster):
    """Ray only counts GPUs, so they need not exist."""
    cluster.replace_node(gpus=2)
    script = f"""
import os, pathlib, ray, strop
from strop.options.scaling import RankOptions
from strop.ranks import ray_launch

def work(ranks, is_restart):
    seen = ranks.gather((os.environ["CUDA_VISIBLE_DEVICES"], ranks.local_rank))
    print(seen) if ranks.is_first else os.kill(os.getpid(), 9)

def run():
    options = RankOptions(nproc=2, ray_address={cluster.address!r}, ray_max_failures=0)
    try:
        ray_launch.run_on_ray(work, options, "auto", pathlib.Path("out"))
    except strop.StropError as error:
        print(error)

run()
ray.init({cluster.address!r})
assert ray.util.placement_group([dict(GPU=1)]).wait(120)
ray_launch.PATIENCE = 3
run()
"""
    out, err = cluster.start([sys.executable, "-c", script]).communicate()
    assert out.count("\n") == 3, (out, err)
    seen, died, waited = out.splitlines()
    assert seen == "[('0,1', 0), ('0,1', 1)]"
    assert "ray_max_failures is 0" in died and died.endswith("was killed, perhaps for memory.")
    assert "in 3 seconds. They need 2 free GPUs" in waited
    cluster.replace_node()
