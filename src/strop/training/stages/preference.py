"""Stages that compare the policy's log-probs with those of the model that the run started from."""

from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from strop.data.dataset import Example
from strop.data.sample import Sample, make_sample
from strop.objectives.dpo import WITHOUT_REFERENCE, DpoObjective
from strop.objectives.kto import KtoObjective
from strop.training.stages.base import Batch, OfflineStage, State, grouped


class _ReferenceStage(OfflineStage):
    headline = "accuracy"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.needs_reference = (
            self.options.stage == "kto" or self.options.loss_type not in WITHOUT_REFERENCE
        )
        self.reference = self.model.weights.snapshot() if self.needs_reference else []
        self._known: dict[tuple[int, int], float] = {}  # by entry and sample: each is computed once

    def add_references(self, examples: list[Example], extras: list[Sample]) -> list[float]:
        """Sets the samples' reference totals, and returns those of `extras`, which aren't kept."""
        keyed = [((e.entry, i), sample) for e in examples for i, sample in enumerate(e.samples)]
        new = {key: sample for key, sample in keyed if key not in self._known}
        totals: list[float] = []
        if new or extras:
            with self.model.weights.swapped(self.reference):
                totals = self.totals([*new.values(), *extras])
        self._known.update(zip(new, totals, strict=False))
        for key, sample in keyed:
            sample.reference_total = self._known[key]
        return totals[len(new) :]

    def totals(self, samples: list[Sample]) -> list[float]:
        # Added up as the objectives do it, so that an unchanged model differs by exactly 0.
        found = self.model.logprobs(samples, self.budget)
        return [torch.from_numpy(logprobs).sum().item() for logprobs in found]

    def state(self) -> State:
        return State(super().state().facts, partial(self._arrays, len(self._known)))

    def _arrays(self, count: int) -> dict[str, np.ndarray]:
        keys, totals = islice(self._known, count), islice(self._known.values(), count)
        return {"keys": np.array([*keys], np.int64), "totals": np.array([*totals], np.float32)}

    def restore(self, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        super().restore(facts, arrays)
        keys = [(entry, index) for entry, index in arrays["keys"].tolist()]
        self._known = dict(zip(keys, arrays["totals"].tolist(), strict=True))


class DpoStage(_ReferenceStage):
    def batch_of(self, examples: list[Example], held_out: bool = False) -> Batch:
        samples, options = grouped(examples), self.options
        if self.needs_reference:
            self.add_references(examples, [])
        settings = str(options.loss_type), options.sft_weight, options.simpo_gamma
        return Batch(samples, DpoObjective(options.beta or 0, *settings))


class KtoStage(_ReferenceStage):
    def batch_of(self, examples: list[Example], held_out: bool = False) -> Batch:
        samples, options = grouped(examples), self.options
        mismatched = self._mismatched(samples)
        before = self.add_references(examples, mismatched)
        ratios = np.subtract(self.totals(mismatched), before)
        baseline = max(float(ratios.mean()), 0.0) if mismatched else 0.0
        weights = options.desirable_weight, options.undesirable_weight
        return Batch(samples, KtoObjective(options.beta or 0, baseline, *weights), {"kl": baseline})

    def _mismatched(self, samples: list[Sample]) -> list[Sample]:
        """Each prompt with an answer of the row before, which the model has no reason to favour."""
        answers = {(sample.group or 0, sample.preferred): sample for sample in samples}
        lasts = {group: sample for (group, _), sample in answers.items()}
        mismatched = []
        for (group, side), own in answers.items() if len(lasts) > 1 else ():
            before = (group - 1) % len(lasts)
            other = answers.get((before, side), lasts[before])
            prompt = own.token_ids[: own.loss_indices[0]]
            answer = other.token_ids[other.loss_indices[0] : other.loss_indices[-1] + 1]
            ids = np.concatenate([prompt, answer])[: self.batches.data.limit]
            mismatched.append(make_sample(own.row, ids, [(len(prompt), len(ids))]))
        return mismatched
