from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from strop.data.sample import Sample
from strop.kernels.transfers import to_device
from strop.model import Readout
from strop.objectives.protocol import Metrics, Objective, Totals, per_sample, per_token


@dataclass(frozen=True)
class GrpoObjective(Objective):
    """A clipped policy gradient."""

    epsilon: float = 0.2
    epsilon_high: float = 0.2
    beta: float = 0.0
    importance_cap: float = 2.0
    loss_type: str = "dapo"
    max_completion_length: int = 1

    @property
    def unit(self) -> Literal["tokens", "samples"]:
        return "tokens" if self.loss_type in ("dapo", "cispo") else "samples"

    def has_gradient(self, sample: Sample) -> bool:
        return bool(np.any(sample.advantage)) or self.beta != 0

    def __call__(
        self, readout: Readout, samples: list[Sample], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        logprobs = readout.logprobs
        lengths = to_device(np.array([len(s.loss_indices) for s in samples]), logprobs.device)
        advantages = per_token(
            (np.full(len(s.loss_indices), s.advantage) for s in samples), logprobs
        )
        sampler = per_token((s.sampled.logprobs if s.sampled else None for s in samples), logprobs)
        old = logprobs.detach()
        if samples[0].old_logprobs is not None:
            old = per_token((s.old_logprobs for s in samples), logprobs)

        log_ratio = logprobs - old
        if self.loss_type == "gspo":
            log_ratio = (per_sample(log_ratio, samples) / lengths).repeat_interleave(
                lengths, output_size=len(logprobs)
            )
        ratio = log_ratio.exp()
        if self.loss_type == "cispo":
            gains = ratio.detach().clamp(max=self.epsilon_high) * advantages * logprobs
            is_clipped = ratio > self.epsilon_high
        else:
            clipped = ratio.clamp(1 - self.epsilon, 1 + self.epsilon_high) * advantages
            gains, is_clipped = (
                torch.minimum(ratio * advantages, clipped),
                clipped < ratio * advantages,
            )
        losses = -(old - sampler).exp().clamp(max=self.importance_cap) * gains
        metrics = {"logprob_gap": (old - sampler).abs(), "clip_fraction": is_clipped}
        if self.beta:
            reference = per_token((s.reference_logprobs for s in samples), logprobs)
            metrics["kl"] = torch.expm1(reference - logprobs) - (reference - logprobs)
            # The ratio makes this the gradient of the divergence, not only of its estimate.
            losses = losses + self.beta * metrics["kl"] * (logprobs - old).exp()

        losses = losses * per_token((s.loss_weights for s in samples), logprobs)
        if self.unit == "tokens":
            return losses.sum() / totals.tokens, metrics
        divisors = self.max_completion_length if self.loss_type == "dr_grpo" else lengths
        return (per_sample(losses, samples) / divisors).sum() / totals.samples, metrics
