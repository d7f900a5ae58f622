from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from strop.data.sample import Sample
from strop.model import Readout
from strop.objectives.protocol import Answers, Metrics, Objective, Totals, per_sample, wins

WITHOUT_REFERENCE, PER_TOKEN = ("orpo", "simpo"), ("ipo", "orpo", "simpo")


@dataclass(frozen=True)
class DpoObjective(Objective):
    """Raises a chosen answer's log-prob over the rejected one's."""

    beta: float
    loss_type: str = "sigmoid"
    sft_weight: float = 0.0
    simpo_gamma: float = 0.5
    unit: Literal["groups"] = "groups"

    def __call__(
        self, readout: Readout, samples: list[Sample], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        answers = Answers(samples, readout.logprobs)
        scores = logprobs = answers.total(per_sample(readout.logprobs, samples))
        if self.loss_type not in WITHOUT_REFERENCE:
            scores = answers.log_ratios(logprobs)
        if self.loss_type in PER_TOKEN:
            scores = scores / answers.lengths
        chosen, rejected = scores.view(-1, 2).T
        loss = self._losses(chosen, rejected).sum() / totals.groups
        if sft_weight := self.sft_weight + (self.loss_type == "orpo"):
            loss = loss - sft_weight * logprobs[::2].sum() / totals.preferred_tokens
        return loss, {
            "accuracy": wins(chosen - rejected),
            "margin": self.beta * (chosen - rejected),
            "reward/chosen": self.beta * chosen,
            "reward/rejected": self.beta * rejected,
        }

    def _losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        lead = chosen - rejected
        match self.loss_type:
            case "hinge":
                return torch.relu(1 - self.beta * lead)
            case "ipo":
                return (lead - 1 / (2 * self.beta)) ** 2
            case "simpo":
                return -logsigmoid(self.beta * lead - self.simpo_gamma)
            case "orpo":
                return -self.beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))
        return -logsigmoid(self.beta * lead)


def _log_odds(logprobs: Tensor) -> Tensor:
    logprobs = logprobs.clamp(max=-1e-7)  # a certain answer would have infinite odds
    return logprobs - torch.log(-torch.expm1(logprobs))
