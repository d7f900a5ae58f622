"""What tests run on ranks. It is apart from them, since the ranks have to import it."""

import os
import re
import signal
import time
import traceback
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from strop.data.renderer import Renderer
from strop.errors import Stopped, StropError
from strop.model import loading, sharding
from strop.ranks.spawning import run_on_ranks
from strop.runs.resuming import parse_training
from strop.runs.source import locate
from strop.training.job import run_rank
from support import train_options


def train_all(runs, count):
    """Starting ranks takes seconds, so one set makes all the runs. An error stands for its run."""
    return run_on_ranks(partial(_train_all, runs), count, "cpu", 300)


def _train_all(runs, ranks):
    outcomes = {}
    for name, options in runs.items():
        try:
            outcomes[name] = run_rank(parse_training(options, None), ranks)
        except (StropError, Stopped) as error:
            traceback.clear_frames(error.__traceback__)
            outcomes[name] = error
        ranks.gather(None)
    return outcomes


def weights_of(run):
    paths = sorted((run.path / "final").glob("*.safetensors"))
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}


def assert_same_run(run, expected, tolerance=1e-5):
    assert not isinstance(run, BaseException), run
    for log in "metrics", "validation":
        for found, wanted in zip(
            *(r.read_log(f"{log}.jsonl") for r in (run, expected)), strict=True
        ):
            # At a tie, accuracy is the sign of a rounding error. A mended reward has another name.
            keys = [key for key in wanted if not re.search("seconds|^accuracy|^reward/", key)]
            numbers = [{key: line[key] for key in keys} for line in (found, wanted)]
            torch.testing.assert_close(*numbers, atol=10 * tolerance, rtol=10 * tolerance)
    answers = [
        [r["completion"] for r in one.read_log("completions.jsonl")] for one in (run, expected)
    ]
    assert answers[0] == answers[1]
    torch.testing.assert_close(weights_of(run), weights_of(expected), atol=tolerance, rtol=0)


def checksum(completions):
    return [sum(map(ord, text)) % 7 for text in completions]


def letters(completions):
    return [sum(c.isascii() and c.isalpha() for c in text) / 8 for text in completions]


def only_one_row(completions, solution):
    """The other rows' groups have no signal, so some steps have one group to train on, or none."""
    return [r * (s == "8") for r, s in zip(checksum(completions), solution, strict=True)]


def failing(completions, trainer_state):
    if trainer_state.global_step == 2 and torch.distributed.get_rank() == 1:
        raise KeyError("odd row")
    return checksum(completions)


def asking_to_stop(completions, trainer_state):
    """Only the last rank gets the signal."""
    is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    if trainer_state.global_step == 2 and is_last:
        os.kill(os.getpid(), signal.SIGTERM)
    return checksum(completions)


def dying(completions, trainer_state):
    if trainer_state.global_step == 2 and torch.distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return checksum(completions)


class Echo:
    def step(self, message):
        return f"Again {len(message['content'])}", checksum([message["content"]])[0]


def steps_done(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def loading_facts(name, ranks):
    """For each rank: the model's bytes, those that it holds, and when it had a whole copy."""
    times, shard = [], sharding.Shards.__init__

    def timed(function):
        def call(*arguments):
            times.append(time.time())
            result = function(*arguments)
            times.append(time.time())
            return result

        return call

    loading.load_network, sharding.Shards.__init__ = timed(loading.load_network), timed(shard)
    options = train_options(name, tuner_type="full", fsdp=True)
    source = locate(options)
    model = loading.load_model(source, Renderer(source, options), options, ranks=ranks)
    held = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in model.memory(True)}
    sizes = 4 * model.network.num_parameters(), sum(one.nbytes() for one in held.values())
    return ranks.gather((*sizes, (times[0], times[-1])))
