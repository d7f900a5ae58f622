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
    group: int | None = None  # samples of one group stay in one micro-batch
    is_scored: bool = False  # its last token only marks where the score is read
    target: float = 0.0  # a pair's margin, or the number of a class
    reference_total: float = 0.0  # the reference's log-prob of all loss tokens
    advantage: float | np.ndarray = 0.0  # in PPO, [loss tokens]
    sampled: Sampled | None = None
    # These are [loss tokens]. Old means from before the first update on this sample.
    reference_logprobs: np.ndarray | None = None
    old_logprobs: np.ndarray | None = None
    old_values: np.ndarray | None = None
    returns: np.ndarray | None = None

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


def scored_sample(row: int, token_ids: Sequence[int] | np.ndarray) -> Sample:
    """A sample whose readout is that of its text's last token."""
    sample = make_sample(row, np.append(token_ids, 0), [(len(token_ids), len(token_ids) + 1)])
    sample.is_scored = True
    return sample
