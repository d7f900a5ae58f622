"""Runs that sample from `strop rollout`."""

import itertools
import time

import pytest
import torch
from safetensors.torch import load_file

import strop
from rollout_servers import rollout_server, until
from strop.errors import StropError
from support import sums

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(llama):
    with rollout_server(llama, "--dtype", "float32", waits=False) as running:
        yield running


def reward_that(at_step=0, does=None):
    steps = itertools.count(1)

    def by_position(completions, **_):
        if len(completions) == 15 and next(steps) == at_step:
            does()
        return [float(index % 3) for index in range(len(completions))]

    return by_position


def train(model, folder, **options):
    defaults = {
        "stage": "grpo",
        "dataset": sums(7),
        "reward_funcs": reward_that(),
        "dtype": "float32",
        "batch_size": 3,
        "num_generations": 5,
        "max_completion_length": 12,
        "max_steps": 4,
        "learning_rate": 3e-3,
        "top_p": 0.9,
    }
    return strop.train(model=model, output_dir=folder, **defaults | options)


def assert_same_run(run, other):
    texts = [[r["completion"] for r in one.read_log("completions.jsonl")] for one in (run, other)]
    assert texts[0] == texts[1]
    files = [sorted((one.path / "final").glob("*model.safetensors")) for one in (run, other)]
    torch.testing.assert_close(*(load_file(path) for (path,) in files), rtol=0, atol=1e-5)
    assert max(metrics["logprob_gap"] for metrics in run.metrics) < 1e-3


def test_a_server_with_a_shorter_context_is_noticed_before_the_first_step(llama, tmp_path, capsys):
    with rollout_server(llama, "--dtype", "float32", "--max_model_len", 60) as server:
        rows = [*sums(6), {"prompt": "a" * 70}]
        with pytest.raises(StropError, match="the engine takes 60 in all"):
            train(llama, tmp_path, **server.options, dataset=rows)
        train(llama, tmp_path, **server.options, max_completion_length=50, max_steps=1)
    assert "ends completions early after prompts of more than 10" in capsys.readouterr().err


class Quiz:
    def __init__(self):
        self.left = 3

    def step(self, message):
        self.left -= 1
        return ("Again" if self.left else None), len(message["content"]) % 3


EPISODES = {"environment": Quiz, "stop": list("aeiou01234"), "max_completion_length": 30}


@pytest.mark.parametrize(
    ("options", "transport"),
    [
        ({"tuner_type": "lora"}, "http"),
        ({"tuner_type": "full"}, "http"),
        ({"tuner_type": "full"}, "broadcast"),
        ({"stage": "ppo"}, "http"),
        (EPISODES, "http"),
    ],
    ids=["lora", "full-http", "full-broadcast", "ppo", "episodes"],
)
def test_it_equals_the_colocated_run(llama, server, tmp_path, options, transport):
    served = train(llama, tmp_path / "a", weight_transport=transport, **options, **server.options)
    assert_same_run(served, train(llama, tmp_path / "b", **options))


def test_training_goes_on_after_a_restart(llama, server, tmp_path):
    def restart():
        first = server.process
        server.kill()
        server.start(waits=False)
        restarted.append(first is not server.process)

    restarted, options = [], {"tuner_type": "full"}
    own = server.options | {
        "weight_transport": "broadcast",
        "reward_funcs": reward_that(2, restart),
    }
    served = train(llama, tmp_path / "a", **options, **own)
    assert restarted == [True]
    assert_same_run(served, train(llama, tmp_path / "b", **options))


def test_a_server_that_stays_away_ends_the_run_with_a_checkpoint(llama, server, tmp_path):
    def kill():
        server.kill()
        killed.append(time.monotonic())

    until(server.is_ready)
    killed, folder = [], tmp_path / "a"
    own = server.options | {"reward_funcs": reward_that(2, kill), "vllm_server_timeout": 3}
    with pytest.raises(StropError, match=f"{server.url} was out of reach for 3 seconds"):
        train(llama, folder, **own)
    assert time.monotonic() - killed[0] < 3 + 10  # with the rest of a step, and the checkpoint
    assert [int(path.name.split("-")[-1]) for path in (folder / "checkpoints").iterdir()] == [2]

    server.start()
    resumed = train(llama, folder, resume=True, **own)
    assert_same_run(resumed, train(llama, tmp_path / "b"))
