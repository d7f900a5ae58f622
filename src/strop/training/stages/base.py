from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from strop.data.dataset import Batches, Example
from strop.data.sample import Sample
from strop.model import Model
from strop.objectives.protocol import Objective
from strop.options import TrainOptions
from strop.rl.rollouts import Collector


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    objective: Objective
    metrics: dict[str, Any] = field(default_factory=dict)
    completions: list[dict[str, Any]] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(len(s.token_ids) - s.is_scored for s in self.samples)


class State(NamedTuple):
    """What a checkpoint keeps of a stage. It is taken at every step, and seldom written."""

    facts: dict[str, Any]  # JSON
    arrays: Callable[[], dict[str, np.ndarray]] = dict


class BaseStage(ABC):
    headline = "loss"  # the metric to watch

    def __init__(
        self, model: Model, options: TrainOptions, batches: Batches, collect: Collector | None
    ) -> None:
        self.model, self.options, self.batches, self.collect = model, options, batches, collect
        self.budget = options.micro_batch_tokens or 1
        self.batches_read = 0

    @abstractmethod
    def next_batch(self) -> Batch: ...

    @abstractmethod
    def trial_batch(self, examples: list[Example]) -> Batch:
        """For a dry run: it costs what they would in a real step. In RL they have completions."""

    def next_examples(self) -> list[Example]:
        self.batches_read += 1
        return self.batches[self.batches_read - 1]

    def state(self) -> State:
        return State({"batches_read": self.batches_read})

    def restore(self, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self.batches_read = facts["batches_read"]


class OfflineStage(BaseStage):
    """Its rows make a batch without sampling, so held-out rows have a loss too."""

    def next_batch(self) -> Batch:
        return self.batch_of(self.next_examples())

    def trial_batch(self, examples: list[Example]) -> Batch:
        return self.batch_of(examples)

    @abstractmethod
    def batch_of(self, examples: list[Example], held_out: bool = False) -> Batch: ...


def grouped(examples: list[Example]) -> list[Sample]:
    """Their samples, with each example's as a group."""
    for group, example in enumerate(examples):
        for sample in example.samples:
            sample.group = group
    return [sample for example in examples for sample in example.samples]
