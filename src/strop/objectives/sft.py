from torch import Tensor

from strop.data.sample import Sample
from strop.objectives.protocol import per_token, total_weight


class SftObjective:
    """The mean negative log-likelihood of the batch's loss tokens."""

    def denominator(self, batch: list[Sample]) -> float:
        return total_weight(batch)

    def has_gradient(self, sample: Sample) -> bool:
        return True

    def __call__(self, logprobs: Tensor, samples: list[Sample]) -> tuple[Tensor, dict[str, Tensor]]:
        weights = per_token((sample.loss_weights for sample in samples), logprobs)
        return -(weights * logprobs).sum(), {}
