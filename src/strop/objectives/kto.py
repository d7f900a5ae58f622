from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from strop.data.sample import Sample
from strop.model import Readout
from strop.objectives.protocol import Answers, Metrics, Objective, Totals, per_sample, wins


@dataclass(frozen=True)
class KtoObjective(Objective):
    """Moves each answer's log-ratio to the reference above the baseline, or below it."""

    beta: float
    baseline: float  # the batch's estimate of the KL divergence
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    unit: Literal["answers"] = "answers"

    def __call__(
        self, readout: Readout, samples: list[Sample], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        answers = Answers(samples, readout.logprobs)
        ratios = answers.log_ratios(answers.total(per_sample(readout.logprobs, samples)))
        good = answers.is_preferred
        leads = torch.where(good, 1, -1) * (ratios - self.baseline)
        weights = torch.where(good, self.desirable_weight, self.undesirable_weight)
        return (weights * torch.sigmoid(-self.beta * leads)).sum() / totals.answers, {
            "accuracy": wins(leads),
            "reward/chosen": self.beta * ratios[good],
            "reward/rejected": self.beta * ratios[~good],
        }
