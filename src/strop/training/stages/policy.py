"""What the stages share that learn from the model's own completions."""

import json
from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np

from strop.background import finished
from strop.data.dataset import Example
from strop.data.sample import Sample, Sampled
from strop.data.storing import pack_samples, unpack_samples
from strop.objectives.protocol import Objective
from strop.options import SamplingOptions, TrainOptions
from strop.options.sampling import DistributionOptions
from strop.rl.advantages import differs
from strop.rl.episode import Episode
from strop.rl.rollouts import Drawing, Rollout, Rollouts, prompts_of
from strop.training.stages.base import BaseStage, Batch, State

Group = list[Rollout]


def sampling_of(options: TrainOptions) -> SamplingOptions:
    return SamplingOptions(
        **{name: getattr(options, name) for name in DistributionOptions.model_fields},
        n=options.num_generations or 1,
        max_new_tokens=options.max_completion_length,
    )


class PolicyStage(BaseStage):
    """A generation is sampled at once, and then trained on part by part, perhaps several times."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        names = self.collect.scorer.names if self.collect else []
        self.headline = f"reward/{names[0]}" if len(names) == 1 else "reward"
        self.beta = self.options.beta or 0.0
        # The reference is the policy that the run starts from, adapter and all.
        self.reference = self.model.weights.snapshot() if self.beta else None
        self.steps_each = self.options.steps_per_generation * self.options.num_iterations
        self.steps_left = 0
        self.parts: list[list[Sample]] = []
        self.metrics: dict[str, Any] = {}
        self.sampled_at = 0  # the version of the weights that made the generation
        self.ahead: Drawing | None = None  # the next generation, with async_generate

    @abstractmethod
    def objective(self) -> Objective: ...

    @abstractmethod
    def prepare(self, groups: list[Group]) -> dict[str, Any]:
        """Gives the samples their advantages and fixed log-probs. Returns further metrics."""

    def next_batch(self) -> Batch:
        records, parts = [], self.options.steps_per_generation
        if self.steps_left:
            self.metrics = self.metrics | {"rollout_seconds": 0.0}
        else:
            self.sampled_at = self.model.weights.version.updates
            groups, rollouts = self.generate()
            self.metrics = rollouts.metrics | self.prepare(groups) | {"logprob_gap": 0.0}
            self.parts = [self.usable(groups[part::parts]) for part in range(parts)]
            self.steps_left, records = self.steps_each, rollouts.records
        self.steps_left -= 1
        part = self.parts[(self.steps_each - self.steps_left - 1) % parts]
        staleness = {"staleness": self.model.weights.version.updates - self.sampled_at}
        metrics = self.metrics | (staleness if self.options.async_generate else {})
        return Batch(part, self.objective(), metrics, records)

    def generate(self) -> tuple[list[Group], Rollouts]:
        """The groups to train on, and all that was sampled."""
        assert self.collect
        generation = self.collect.finish(self.ahead or self.collect.start(*self._upcoming()))
        self.batches_read += self.options.steps_per_generation
        self.sampled_at, self.ahead = min(self.sampled_at, generation.weight_version), None
        progress = self.collect.scorer.trainer_state
        if (
            self.options.async_generate
            and progress.global_step + self.steps_each < progress.max_steps
        ):
            self.ahead = self.collect.start(*self._upcoming(), ahead=True)
        rollouts = generation.scored_by(self.collect.scorer)
        return rollouts.groups, rollouts

    def preview(self, examples: list[Example]) -> Rollouts:
        """What the next generation would hold for these prompts. The run does not move on."""
        assert self.collect
        return self.collect.generate(examples, self._upcoming()[1]).scored_by(self.collect.scorer)

    def has_signal(self, groups: list[Group]) -> bool:
        """Whether the rewards make any completion better than those that it is compared with."""
        return differs([r.reward for group in groups for r in group if self.is_usable(r)])

    def trial_batch(self, examples: list[Example]) -> Batch:
        samples = [sample for example in examples for sample in example.samples]
        for sample in samples:
            count = len(sample.loss_indices)
            drawn = np.full(count, -20, np.float32), np.full(count, self.model.vocabulary)
            sample.sampled = sample.sampled or Sampled(sampling_of(self.options), *drawn)
        self.prepare([[Rollout(s, float(n), False, {}) for n, s in enumerate(samples)]])
        for sample in samples:  # one without an advantage would be skipped
            sample.advantage = sample.advantage if np.any(sample.advantage) else 1.0
        return Batch(samples, self.objective())

    def _upcoming(self) -> tuple[list[Example], SamplingOptions]:
        numbers = range(self.batches_read, self.batches_read + self.options.steps_per_generation)
        seed = {"seed": self.options.seed << 32 | self.batches_read}
        examples = [example for number in numbers for example in self.batches[number]]
        return examples, sampling_of(self.options).model_copy(update=seed)

    def is_usable(self, rollout: Rollout) -> bool:
        is_masked = rollout.is_cut_off and self.options.mask_truncated_completions
        return rollout.reward is not None and not is_masked

    def usable(self, groups: list[Group]) -> list[Sample]:
        return [rollout.sample for group in groups for rollout in group if self.is_usable(rollout)]

    def add_references(self, samples: list[Sample]) -> None:
        if self.reference is not None:
            with self.model.weights.swapped(self.reference):
                for sample, found in zip(
                    samples, self.model.logprobs(samples, self.budget), strict=True
                ):
                    sample.reference_logprobs = found

    def state(self) -> State:
        parts = self.parts if self.steps_left else []
        facts = {"steps_left": self.steps_left, "beta": self.beta, "metrics": self.metrics}
        facts |= {"part_sizes": list(map(len, parts)), "sampled_at": self.sampled_at}
        samples = [sample for part in parts for sample in part]
        return State(super().state().facts | facts, partial(_arrays, samples, self.ahead))

    def restore(self, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        super().restore(facts, arrays)
        self.steps_left, self.beta, self.metrics = (
            facts["steps_left"],
            facts["beta"],
            facts["metrics"],
        )
        self.sampled_at = facts["sampled_at"]
        if (ahead := arrays.pop("ahead", None)) is not None:
            groups = json.loads(ahead.tobytes()).items()
            played = finished({int(n): [Episode(**e) for e in group] for n, group in groups})
            self.ahead = Drawing(*prompts_of(*self._upcoming()), played)
        samples = iter(unpack_samples(arrays, sampling_of(self.options)))
        self.parts = [[next(samples) for _ in range(size)] for size in facts["part_sizes"]]


def _arrays(samples: list[Sample], ahead: Drawing | None) -> dict[str, np.ndarray]:
    """It waits for the next generation, whose weights are gone. One that failed is drawn again."""
    arrays = pack_samples(samples)
    if ahead and not ahead.played.exception():
        text = json.dumps(ahead.played.result(), default=vars)
        arrays["ahead"] = np.frombuffer(bytearray(text.encode()), np.uint8)
    return arrays
