from collections.abc import Iterable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from strop.data.sample import Sample


class Objective(Protocol):
    """Returns sums, never means. The loop divides once, by a number that it takes from the whole
    batch, so the update can't depend on how the batch is split.
    """

    def denominator(self, batch: list[Sample]) -> float: ...

    def has_gradient(self, sample: Sample) -> bool:
        """If not, the sample is not run. It still counts in the denominator."""

    def __call__(self, logprobs: Tensor, samples: list[Sample]) -> tuple[Tensor, dict[str, Tensor]]:
        """The summed loss, and metrics per token. `logprobs` is [loss tokens], sample by sample."""


def total_weight(batch: list[Sample]) -> float:
    return float(sum(sample.weights.sum(dtype=np.float64) for sample in batch))


def per_token(values: Iterable[np.ndarray | None], like: Tensor) -> Tensor:
    """Joins one array per sample into a tensor that lines up with the log-probs."""
    return torch.from_numpy(np.concatenate(list(values))).to(like)  # type: ignore[arg-type]
