"""Stages that learn from the model's own completions."""

import json
from abc import abstractmethod
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from strop.background import finished
from strop.data.dataset import Example
from strop.data.sample import Sample, Sampled
from strop.data.storing import pack_samples, unpack_samples
from strop.objectives.grpo import GrpoObjective
from strop.objectives.ppo import PpoObjective
from strop.objectives.protocol import Objective
from strop.options import SamplingOptions, TrainOptions
from strop.options.sampling import DistributionOptions
from strop.rl.advantages import differs, generalized_advantages, group_advantages, whitened
from strop.rl.episode import Episode
from strop.rl.rollouts import Drawing, Rollout, Rollouts, prompts_of
from strop.training.stages.base import BaseStage, Batch, State

KL_GAIN = 0.1  # how fast PPO's beta follows the error, which is clipped to 20%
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


class GrpoStage(PolicyStage):
    def objective(self) -> Objective:
        options = self.options
        return GrpoObjective(
            options.epsilon,
            options.epsilon_high or options.epsilon,
            self.beta,
            options.importance_sampling_cap,
            str(options.loss_type),
            options.max_completion_length,
        )

    def generate(self) -> tuple[list[Group], Rollouts]:
        groups, first = super().generate()
        if not self.options.dynamic_sample:
            return groups, first
        # The mean reward stays that of the first draw: the further ones depend on it.
        metrics, drawn = first.metrics | {"resampled": 0}, list(groups)
        for _ in range(self.options.max_resample_times):
            if sum(map(_teaches, drawn)) >= len(groups):
                break
            more, rollouts = super().generate()
            drawn += more
            metrics["resampled"] += len(more)
            for name in ("completion_tokens", "rollout_seconds", "unscored", "timed_out"):
                metrics[name] += rollouts.metrics[name]
        best = sorted(drawn, key=lambda group: not _teaches(group))[: len(groups)]
        return best, Rollouts(drawn, metrics)

    def preview(self, examples: list[Example]) -> Rollouts:
        self._add_advantages((rollouts := super().preview(examples)).groups)
        return rollouts

    def has_signal(self, groups: list[Group]) -> bool:
        return any(sample.advantage for sample in self.usable(groups))

    def _add_advantages(self, groups: list[Group]) -> None:
        options, rewards = self.options, [[rollout.reward for rollout in g] for g in groups]
        found = group_advantages(rewards, options.advantage_estimator, str(options.scale_rewards))
        for group, advantages in zip(groups, found, strict=True):
            for rollout, advantage in zip(group, advantages, strict=True):
                rollout.sample.advantage, rollout.record["advantage"] = advantage or 0.0, advantage

    def prepare(self, groups: list[Group]) -> dict[str, Any]:
        self._add_advantages(groups)
        samples = list(filter(self.objective().has_gradient, self.usable(groups)))
        self.add_references(samples)
        if self.steps_each > 1:
            for sample, old in zip(samples, self.model.logprobs(samples, self.budget), strict=True):
                sample.old_logprobs = old
        return {"equal_reward_fraction": 1 - fmean(map(_teaches, groups))}


class PpoStage(PolicyStage):
    def objective(self) -> Objective:
        options = self.options
        clips = options.epsilon, options.epsilon_high or options.epsilon
        policy = GrpoObjective(*clips, importance_cap=options.importance_sampling_cap)
        return PpoObjective(policy, options.vf_coef, options.cliprange_value)

    def prepare(self, groups: list[Group]) -> dict[str, Any]:
        rollouts = [rollout for group in groups for rollout in group if self.is_usable(rollout)]
        if not (samples := [rollout.sample for rollout in rollouts]):
            return {}
        rewards, head = [rollout.reward or 0.0 for rollout in rollouts], self.model.network.score
        if not head.weight.any() and not head.bias.any():  # a new head starts at the right level
            head.bias.data.fill_(fmean(rewards))
        self.add_references(samples)
        read = self.model.read(samples, self.budget, "logprobs", "scores")
        for sample, logprobs, scores in zip(samples, *read, strict=True):
            sample.old_logprobs, sample.old_values = logprobs, scores[:, 0].copy()
        kl = add_token_advantages(samples, rewards, self.beta, self.options)
        metrics = {"kl": kl, "beta": self.beta}
        if target := self.options.target_kl:
            self.beta *= 1 + KL_GAIN * min(max(kl / target - 1, -0.2), 0.2)
        return metrics


def add_token_advantages(
    samples: list[Sample], scores: list[float], beta: float, options: TrainOptions
) -> float:
    """PPO's advantages and returns. It returns the mean KL divergence of a completion."""
    divergences, rewards = [], []
    for sample, score in zip(samples, scores, strict=True):
        old = np.asarray(sample.old_logprobs, np.float64)
        divergences.append(
            old - (old if sample.reference_logprobs is None else sample.reference_logprobs)
        )
        rewards.append(-beta * divergences[-1])
        rewards[-1][-1] += score
    rewards = whitened(rewards, keep_mean=True) if options.whiten_rewards else rewards
    advantages = []
    for sample, own in zip(samples, rewards, strict=True):
        values = np.asarray(sample.old_values)
        advantages.append(generalized_advantages(own, values, options.gamma, options.lam))
        sample.returns = advantages[-1] + values
    advantages = whitened(advantages) if options.whiten_advantages else advantages
    for sample, own in zip(samples, advantages, strict=True):
        sample.advantage = own
    return fmean(float(divergence.sum()) for divergence in divergences)


def _arrays(samples: list[Sample], ahead: Drawing | None) -> dict[str, np.ndarray]:
    """It waits for the next generation, whose weights are gone. One that failed is drawn again."""
    arrays = pack_samples(samples)
    if ahead and not ahead.played.exception():
        text = json.dumps(ahead.played.result(), default=vars)
        arrays["ahead"] = np.frombuffer(bytearray(text.encode()), np.uint8)
    return arrays


def _teaches(group: Group) -> bool:
    return differs([rollout.reward for rollout in group])
