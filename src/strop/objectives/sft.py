from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from strop.data.sample import Sample
from strop.model import Readout
from strop.objectives.protocol import Metrics, Objective, Totals, per_token


@dataclass(frozen=True)
class SftObjective(Objective):
    """The mean negative log-likelihood of the batch's loss tokens."""

    with_accuracy: bool = False  # it costs a second pass through the head
    unit: Literal["tokens"] = "tokens"

    def __call__(
        self, readout: Readout, samples: list[Sample], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        weights = per_token((sample.loss_weights for sample in samples), readout.logprobs)
        metrics = {"token_accuracy": readout.is_likeliest} if self.with_accuracy else {}
        return -(weights * readout.logprobs).sum() / totals.tokens, metrics
