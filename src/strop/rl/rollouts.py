"""Prompts -> completions -> rewards -> Samples. The ids that were sampled are those trained on."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.data.dataset import Example
from strop.data.sample import Sample, Sampled, make_sample
from strop.engine import Completion, Engine, Request
from strop.options import SamplingOptions
from strop.rl.advantages import group_advantages
from strop.rl.scoring import Scorer


@dataclass(frozen=True)
class Rollouts:
    samples: list[Sample]
    records: list[dict[str, Any]]  # one per completion, for the run folder
    metrics: dict[str, Any]


def collect(
    engine: Engine, scorer: Scorer, examples: list[Example], options: SamplingOptions
) -> Rollouts:
    started = time.perf_counter()
    requests = [Request(example.samples[0].token_ids.tolist(), options) for example in examples]
    engine.wake()
    groups = engine.complete(requests)
    engine.sleep()
    seconds = time.perf_counter() - started
    scores = scorer.score([example.conversation for example in examples], groups)

    samples: list[Sample] = []
    records: list[dict[str, Any]] = []
    for example, request, group in zip(examples, requests, groups, strict=True):
        row = example.conversation
        advantages = group_advantages(scores.totals[len(records) : len(records) + len(group)])
        for number, (completion, advantage) in enumerate(zip(group, advantages, strict=True)):
            index = len(records)
            if advantage is not None:
                samples.append(_sample(row.row, request, completion, advantage))
            extras = {n: v[index] for n, v in scores.extra_columns.items() if index < len(v)}
            record = {
                "row": row.row,
                "sample": number,
                "prompt": row.written_prompt,
                "completion": completion.text,
                "finish_reason": completion.finish_reason,
                "reward": scores.totals[index],
                "rewards": {name: values[index] for name, values in scores.by_function.items()},
                "advantage": advantage,
            }
            records.append(record | ({"extra": extras} if extras else {}))
    metrics = scores.means() | {
        "unscored": scores.totals.count(None),
        "completion_tokens": sum(len(c.token_ids) for group in groups for c in group),
        "rollout_seconds": seconds,
    }
    return Rollouts(samples, records, metrics)


def _sample(row: int, request: Request, completion: Completion, advantage: float) -> Sample:
    token_ids = request.prompt_ids + completion.token_ids
    sample = make_sample(row, token_ids, [(len(request.prompt_ids), len(token_ids))])
    logprobs = np.array(completion.logprobs, np.float32)
    sample.sampled = Sampled(request.options, logprobs, np.array(completion.kept))
    sample.advantage = advantage
    return sample
