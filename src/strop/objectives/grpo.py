from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from strop.data.sample import Sample
from strop.objectives.protocol import per_token, total_weight


@dataclass(frozen=True)
class GrpoObjective:
    """A clipped policy gradient, averaged over all completion tokens of the batch."""

    epsilon: float
    beta: float
    importance_cap: float

    def denominator(self, batch: list[Sample]) -> float:
        return total_weight(batch)

    def has_gradient(self, sample: Sample) -> bool:
        return sample.advantage != 0 or self.beta != 0

    def __call__(self, logprobs: Tensor, samples: list[Sample]) -> tuple[Tensor, dict[str, Tensor]]:
        weights = per_token((s.loss_weights for s in samples), logprobs)
        advantages = per_token(
            (np.full(len(s.loss_indices), s.advantage) for s in samples), logprobs
        )
        sampler = per_token((s.sampled.logprobs if s.sampled else None for s in samples), logprobs)
        old = logprobs.detach()
        if samples[0].old_logprobs is not None:
            old = per_token((s.old_logprobs for s in samples), logprobs)

        ratio = (logprobs - old).exp()
        clipped = ratio.clamp(1 - self.epsilon, 1 + self.epsilon)
        importance = (old - sampler).exp().clamp(max=self.importance_cap)
        losses = -importance * torch.minimum(ratio * advantages, clipped * advantages)
        metrics = {
            "logprob_gap": (old - sampler).abs(),
            "clip_fraction": (clipped * advantages < ratio * advantages).float(),
        }
        if self.beta:
            reference = per_token((s.reference_logprobs for s in samples), logprobs)
            metrics["kl"] = torch.expm1(reference - logprobs) - (reference - logprobs)
            losses = losses + self.beta * metrics["kl"]
        return (weights * losses).sum(), metrics
