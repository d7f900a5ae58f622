"""Prompts -> episodes -> rewards -> Samples. The ids that were sampled are those trained on."""

import time
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from strop.data.conversation import Conversation
from strop.data.dataset import Example
from strop.data.sample import Sample, Sampled, make_sample
from strop.engine import Request
from strop.options import SamplingOptions
from strop.ranks import Ranks
from strop.rl.episode import Episode
from strop.rl.sampler import Played, Sampler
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
    ranks: Ranks

    @property
    def weight_version(self) -> int:
        return min(episode.weight_version for group in self.groups for episode in group)

    def scored_by(self, scorer: Scorer) -> Rollouts:
        """Each rank scores some of the groups."""
        rank, size, count = self.ranks.rank, self.ranks.size, len(self.groups)
        own = slice(count * rank // size, count * (rank + 1) // size)
        scores = Scores.joined(
            self.ranks.each(partial(scorer.score, self.rows[own], self.groups[own]))
        )
        rollouts, index = [], 0
        for row, request, group in zip(self.rows, self.requests, self.groups, strict=True):
            rollouts.append(
                [_rollout(row, request, e, n, scores, index + n) for n, e in enumerate(group)]
            )
            index += len(group)
        metrics = scores.means() | {"unscored": scores.totals.count(None)} | self.metrics
        return Rollouts(rollouts, metrics)


@dataclass(frozen=True)
class Drawing:
    """A generation that may still be under way."""

    rows: list[Conversation]
    requests: list[Request]
    played: Future[Played]
    seconds: float = 0.0  # that the trainer has spent on it


@dataclass(frozen=True)
class Collector:
    sampler: Sampler
    scorer: Scorer

    def generate(self, examples: list[Example], options: SamplingOptions) -> Generation:
        return self.finish(self.start(examples, options))

    def start(
        self, examples: list[Example], options: SamplingOptions, ahead: bool = False
    ) -> Drawing:
        started, (rows, requests) = time.perf_counter(), prompts_of(examples, options)
        played = self.sampler.start(rows, requests, ahead)
        return Drawing(rows, requests, played, time.perf_counter() - started)

    def finish(self, drawing: Drawing) -> Generation:
        started = time.perf_counter()
        groups = self.sampler.finish(drawing.played)
        episodes = [episode for group in groups for episode in group]
        logprobs = [logprob for episode in episodes for logprob in episode.logprobs]
        metrics = {
            "completion_tokens": len(logprobs),
            "completion_length": len(logprobs) / len(episodes),
            "cut_off_fraction": fmean(episode.finish_reason == "length" for episode in episodes),
            "rollout_seconds": drawing.seconds + time.perf_counter() - started,
        }
        metrics |= {"entropy": -fmean(logprobs)} if drawing.requests[0].options.temperature else {}
        metrics |= {"turns": fmean(len(e.spans) for e in episodes)} if self.sampler.world else {}
        return Generation(drawing.rows, drawing.requests, groups, metrics, self.sampler.ranks)


def prompts_of(
    examples: list[Example], options: SamplingOptions
) -> tuple[list[Conversation], list[Request]]:
    requests = [Request(example.samples[0].token_ids.tolist(), options) for example in examples]
    return [example.conversation for example in examples], requests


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
