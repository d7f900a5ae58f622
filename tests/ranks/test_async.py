"""The next generation is sampled by a server while ranks train on this one."""

import threading

import numpy as np
import pytest

import rank_jobs
import strop
from rank_jobs import assert_same_run, train_all
from rollout_servers import rollout_server
from strop.errors import Stopped, StropError
from strop.rl.sampler import Sampler
from strop.training.optimizer import Optimizer
from support import sums

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(llama):
    with rollout_server(llama, "--dtype", "float32") as started:
        yield started


@pytest.fixture
def options(llama, server, tmp_path_factory):
    common = {"stage": "grpo", "model": llama, "dataset": sums(7), "dtype": "float32"}
    common |= {"batch_size": 3, "num_generations": 4, "max_completion_length": 8, "max_steps": 6}
    common |= {"learning_rate": 3e-3, "reward_funcs": rank_jobs.checksum, "adam_epsilon": 1e-4}
    common |= server.options | {"async_generate": True}
    return lambda **own: common | {"output_dir": str(tmp_path_factory.mktemp("run"))} | own


def column(run, name):
    return [metrics[name] for metrics in run.metrics]


def test_two_ranks_learn_from_a_server_within_the_bound(options):
    learning = {"reward_funcs": rank_jobs.letters, "max_steps": 30, "num_generations": 16}
    sharded = {"tuner_type": "full", "fsdp": True, "weight_transport": "broadcast"}
    twice = {"steps_per_generation": 2, "val_size": 2, "eval_steps": 3}
    runs = {"lora": options(**learning), "full": options(**learning, **sharded)}
    runs |= {"twice": options(**twice), "stopped": options(reward_funcs=rank_jobs.asking_to_stop)}
    runs = train_all(runs, 2)
    for run in runs["lora"], runs["full"]:
        rewards = column(run, "reward")
        assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.2
        assert column(run, "staleness") == [0] + [1] * 29
    assert column(runs["twice"], "staleness") == [0, 1, 2, 3, 2, 3]
    assert_same_run(runs["twice"], strop.train(**options(**twice)))
    assert isinstance(runs["stopped"], Stopped)


def test_the_gap_shows_that_samples_are_one_update_old(options):
    first, *later = column(strop.train(**options(lr_scheduler_type="constant")), "logprob_gap")
    current = column(strop.train(**options(async_generate=False)), "logprob_gap")
    assert max(first, *current) < 1e-3 < 0.02 < min(later)


def test_training_does_not_wait_for_the_next_generation(options, monkeypatch):
    stepped, play, step, overlaps = threading.Semaphore(0), Sampler._play, Optimizer.step, []

    def held_until_a_step(*arguments):
        if threading.current_thread() is not threading.main_thread():
            overlaps.append(stepped.acquire(timeout=60))
        return play(*arguments)

    monkeypatch.setattr(Sampler, "_play", held_until_a_step)
    monkeypatch.setattr(Optimizer, "step", lambda *given: (step(*given), stepped.release())[0])
    strop.train(**options())
    assert overlaps == [True] * 5


@pytest.mark.parametrize("settings", [{}, {"environment": rank_jobs.Echo, "stop": list("aeiou")}])
def test_a_resumed_run_keeps_the_generation_under_way(options, settings):
    def reward(completion_ids, trainer_state):
        if trainer_state.global_step == failing_step:
            raise KeyError
        return [sum(ids) % 5 for ids in completion_ids]

    own, failing_step = options(reward_funcs=reward, max_turns=2, **settings), 3
    with pytest.raises(StropError, match="KeyError"):
        strop.train(**own)
    failing_step = None
    expected = strop.train(**options(reward_funcs=reward, max_turns=2, **settings))
    assert_same_run(strop.train(resume=True, **own), expected)
