"""PPO compares each token's return with what a value head expected."""

from statistics import fmean
from typing import Any

import numpy as np

from strop.data.sample import Sample
from strop.objectives.grpo import GrpoObjective
from strop.objectives.ppo import PpoObjective
from strop.objectives.protocol import Objective
from strop.options import TrainOptions
from strop.rl.advantages import generalized_advantages, whitened
from strop.training.stages.policy import Group, PolicyStage

KL_GAIN = 0.1  # how fast PPO's beta follows the error, which is clipped to 20%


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
