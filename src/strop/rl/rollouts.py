"""Prompts -> episodes -> rewards -> Samples. The ids that were sampled are those trained on."""

import time
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from strop.data.conversation import Conversation
from strop.data.dataset import Example
from strop.data.sample import Sample, Sampled, make_sample
from strop.engine import Completion, Engine, Request
from strop.options import SamplingOptions
from strop.rl.episode import Episode
from strop.rl.playing import Player
from strop.rl.scoring import Scorer, Scores


@dataclass(frozen=True)
class Rollout:
    sample: Sample
    reward: float | None
    is_cut_off: bool
    record: dict[str, Any]  # for the run folder


@dataclass(frozen=True)
class Rollouts:
    groups: list[list[Rollout]]  # one for each prompt
    metrics: dict[str, Any]

    @property
    def records(self) -> list[dict[str, Any]]:
        return [rollout.record for group in self.groups for rollout in group]


@dataclass(frozen=True)
class Generation:
    """Episodes that have no rewards yet. Several scorers may read the same ones."""

    rows: list[Conversation]
    requests: list[Request]
    groups: list[list[Episode]]  # one for each row
    metrics: dict[str, Any]

    def scored_by(self, scorer: Scorer) -> Rollouts:
        scores, rollouts, index = scorer.score(self.rows, self.groups), [], 0
        for row, request, group in zip(self.rows, self.requests, self.groups, strict=True):
            rollouts.append(
                [_rollout(row, request, e, n, scores, index + n) for n, e in enumerate(group)]
            )
            index += len(group)
        metrics = scores.means() | {"unscored": scores.totals.count(None)} | self.metrics
        return Rollouts(rollouts, metrics)


@dataclass(frozen=True)
class Collector:
    engine: Engine
    scorer: Scorer
    player: Player | None = None

    def __call__(self, examples: list[Example], options: SamplingOptions) -> Rollouts:
        return self.generate(examples, options).scored_by(self.scorer)

    def generate(self, examples: list[Example], options: SamplingOptions) -> Generation:
        started, rows = time.perf_counter(), [example.conversation for example in examples]
        requests = [Request(example.samples[0].token_ids.tolist(), options) for example in examples]
        self.engine.wake()
        if self.player:
            groups = self.player.play(rows, requests)
        else:
            groups = [list(map(_one_turn, group)) for group in self.engine.complete(requests)]
        self.engine.sleep()
        seconds = time.perf_counter() - started

        episodes = [episode for group in groups for episode in group]
        logprobs = [logprob for episode in episodes for logprob in episode.logprobs]
        metrics = {
            "completion_tokens": len(logprobs),
            "cut_off_fraction": fmean(episode.finish_reason == "length" for episode in episodes),
            "rollout_seconds": seconds,
        }
        metrics |= {"entropy": -fmean(logprobs)} if options.temperature else {}
        metrics |= {"turns": fmean(len(e.spans) for e in episodes)} if self.player else {}
        return Generation(rows, requests, groups, metrics)


def _one_turn(completion: Completion) -> Episode:
    episode = Episode(token_ids=completion.token_ids)
    episode.add_turn(completion)
    return episode


def _rollout(
    row: Conversation, request: Request, episode: Episode, number: int, scores: Scores, index: int
) -> Rollout:
    """`number` counts within the group, and `index` within the scores."""
    spans = [(len(request.prompt_ids) + a, len(request.prompt_ids) + b) for a, b in episode.spans]
    sample = make_sample(row.row, request.prompt_ids + episode.token_ids, spans)
    drawn = np.array(episode.logprobs, np.float32), np.array(episode.kept)
    sample.sampled = Sampled(request.options, *drawn)
    record = {
        "row": row.row,
        "sample": number,
        "prompt": row.written_prompt,
        "completion": episode.text,
        "finish_reason": episode.finish_reason,
        "reward": scores.totals[index],
        "rewards": {name: values[index] for name, values in scores.by_function.items()},
    }
    extras = {name: v[index] for name, v in scores.extra_columns.items() if index < len(v)}
    record |= {k: v for k, v in {"messages": episode.messages, "extra": extras}.items() if v}
    return Rollout(sample, scores.totals[index], episode.finish_reason == "length", record)
