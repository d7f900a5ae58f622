"""GRPO compares a prompt's completions with one another."""

from statistics import fmean
from typing import Any

from strop.data.dataset import Example
from strop.objectives.grpo import GrpoObjective
from strop.objectives.protocol import Objective
from strop.rl.advantages import differs, group_advantages
from strop.rl.rollouts import Rollouts
from strop.training.stages.policy import Group, PolicyStage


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


def _teaches(group: Group) -> bool:
    return differs([rollout.reward for rollout in group])
