from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from strop.data.sample import Sample
from strop.kernels.transfers import to_device
from strop.model import Readout

Metrics = dict[str, Tensor]  # a value for each token, answer or pair; the loop takes their mean


@dataclass(frozen=True)
class Totals:
    """The sizes of a whole batch. Samples that are not run count too."""

    tokens: float
    preferred_tokens: float
    samples: int
    groups: int
    answers: int

    @staticmethod
    def of(batch: list[Sample]) -> "Totals":
        weights = [float(sample.weights.sum(dtype=np.float64)) for sample in batch]
        preferred = sum(w for w, sample in zip(weights, batch, strict=True) if sample.preferred)
        groups, answers = {s.group for s in batch}, {(s.group, s.preferred) for s in batch}
        return Totals(sum(weights), preferred, len(batch), len(groups), len(answers))


class Objective(Protocol):
    """Divides by totals of the whole batch, so the update can't depend on how that is split."""

    @property
    def unit(self) -> Literal["tokens", "samples", "groups", "answers"]:
        """What the loss is a mean over."""

    def has_gradient(self, sample: Sample) -> bool:
        """If not, the sample is not run."""
        return True

    def __call__(
        self, readout: Readout, samples: list[Sample], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        """These samples' share of the batch's loss. A group's samples always come together."""


def per_token(values: Iterable[np.ndarray | None], like: Tensor) -> Tensor:
    """Joins one array per sample into a tensor that lines up with the readout."""
    return _on_device_of(like, np.concatenate(list(values)))  # type: ignore[arg-type]


def _on_device_of(like: Tensor, values: np.ndarray | Tensor) -> Tensor:
    return to_device(torch.as_tensor(values, dtype=like.dtype), like.device)


def per_sample(values: Tensor, samples: list[Sample]) -> Tensor:
    """Sums each sample's loss tokens."""
    parts = values.split([len(sample.loss_indices) for sample in samples])
    return torch.stack([part.sum() for part in parts])


def wins(leads: Tensor) -> Tensor:
    """A tie counts half, so a model that prefers nothing has an accuracy of 0.5."""
    return (leads.sign() + 1) / 2


class Answers:
    """The answers that samples hold. One has several samples where a template rewrites turns."""

    def __init__(self, samples: list[Sample], like: Tensor) -> None:
        keys = sorted({(sample.group, not sample.preferred) for sample in samples})
        members = [[(s.group, not s.preferred) == key for s in samples] for key in keys]
        self._samples, self._members = samples, _on_device_of(like, np.array(members))
        self.is_preferred = to_device(np.array([not worse for _, worse in keys]), like.device)
        self.lengths = self.total([len(sample.loss_indices) for sample in samples])

    def total(self, values: Tensor | list[float]) -> Tensor:
        """From a value for each sample to one for each answer, with a pair's chosen one first."""
        return (self._members * _on_device_of(self._members, torch.as_tensor(values))).sum(1)

    def log_ratios(self, logprobs: Tensor) -> Tensor:
        """Each answer's log-prob, less the one that the reference gives it."""
        return logprobs - self.total([sample.reference_total for sample in self._samples])
