"""What every stage trains on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.options import SamplingOptions

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Sampled:
    """How the loss tokens were drawn, so that the trainer can score the same distribution."""

    options: SamplingOptions
    logprobs: np.ndarray  # [loss tokens]
    kept: np.ndarray  # [loss tokens] how many of the likeliest tokens top-k, top-p and min-p left


@dataclass(eq=False, slots=True)
class Sample:
    row: int
    token_ids: np.ndarray  # [length] int32
    weights: np.ndarray  # [length] float32: the loss weight of predicting that token
    preferred: bool | None = None  # a chosen or desirable answer, or the opposite
    advantage: float = 0.0
    sampled: Sampled | None = None
    reference_logprobs: np.ndarray | None = None  # [loss tokens]
    old_logprobs: np.ndarray | None = None  # [loss tokens] before the first update on this sample

    @property
    def loss_indices(self) -> np.ndarray:
        return np.flatnonzero(self.weights)

    @property
    def loss_weights(self) -> np.ndarray:
        return self.weights[self.loss_indices]

    @property
    def inputs(self) -> np.ndarray:
        """The tokens that the model has to read: those before the last loss token, if any."""
        indices = self.loss_indices
        return self.token_ids[: indices[-1]] if len(indices) else self.token_ids

    @property
    def labels(self) -> np.ndarray:
        return np.where(self.weights != 0, self.token_ids, IGNORED_LABEL)


def make_sample(
    row: int,
    token_ids: Sequence[int] | np.ndarray,
    trained: list[tuple[int, int]],
    preferred: bool | None = None,
) -> Sample:
    """A sample with weight 1 in each (start, end) span."""
    weights = np.zeros(len(token_ids), np.float32)
    for start, end in trained:
        weights[start:end] = 1
    return Sample(row, np.array(token_ids, np.int32), weights, preferred)
