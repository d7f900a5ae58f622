from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from strop.data.sample import Sample
from strop.model import Readout
from strop.objectives.grpo import GrpoObjective
from strop.objectives.protocol import Metrics, Objective, Totals, per_token


@dataclass(frozen=True)
class PpoObjective(Objective):
    """The clipped policy gradient on each token's own advantage, and a clipped value loss."""

    policy: GrpoObjective
    value_weight: float
    value_clip: float
    unit: Literal["tokens"] = "tokens"

    def __call__(
        self, readout: Readout, samples: list[Sample], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        loss, metrics = self.policy(readout, samples, totals)
        values = readout.scores[:, 0]
        old = per_token((sample.old_values for sample in samples), values)
        returns = per_token((sample.returns for sample in samples), values)
        clipped = old + (values - old).clamp(-self.value_clip, self.value_clip)
        errors = 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)
        loss = loss + self.value_weight * errors.sum() / totals.tokens
        return loss, metrics | {"value_loss": errors}
