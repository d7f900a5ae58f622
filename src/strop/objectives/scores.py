"""Losses on the score head. Each sample has one loss token, which stands after its text."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from strop.data.sample import Sample
from strop.model import Readout
from strop.objectives.protocol import Answers, Metrics, Objective, Totals, wins


@dataclass(frozen=True)
class RewardObjective(Objective):
    """Bradley-Terry: the chosen answer should score more than the rejected one, by its margin."""

    centering: float = 0.0
    unit: Literal["groups"] = "groups"

    def __call__(
        self, readout: Readout, samples: list[Sample], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        answers = Answers(samples, readout.scores)
        chosen, rejected = answers.total(readout.scores[:, 0]).view(-1, 2).T
        margins = answers.total([sample.target for sample in samples])[::2]
        losses = (
            -logsigmoid(chosen - rejected - margins) + self.centering * (chosen + rejected) ** 2
        )
        metrics = {"accuracy": wins(chosen - rejected), "margin": chosen - rejected}
        return losses.sum() / totals.groups, metrics


@dataclass(frozen=True)
class ClassObjective(Objective):
    unit: Literal["samples"] = "samples"

    def __call__(
        self, readout: Readout, samples: list[Sample], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        classes = torch.tensor([int(s.target) for s in samples], device=readout.scores.device)
        loss = cross_entropy(readout.scores, classes, reduction="sum") / totals.samples
        return loss, {"accuracy": readout.scores.argmax(-1) == classes}
