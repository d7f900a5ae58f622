"""Stages whose rows say all that there is to learn."""

from strop.data.dataset import Example
from strop.data.sample import Sample, scored_sample
from strop.objectives.scores import ClassObjective, RewardObjective
from strop.objectives.sft import SftObjective
from strop.training.stages.base import Batch, OfflineStage


class SftStage(OfflineStage):
    def batch_of(self, examples: list[Example], held_out: bool = False) -> Batch:
        samples = [sample for example in examples for sample in example.samples]
        return Batch(samples, SftObjective(with_accuracy=held_out))


class RewardStage(OfflineStage):
    headline = "accuracy"

    def batch_of(self, examples: list[Example], held_out: bool = False) -> Batch:
        samples: list[Sample] = []
        for group, example in enumerate(examples):
            # An answer's last sample holds the whole of it.
            for side, whole in {sample.preferred: sample for sample in example.samples}.items():
                samples.append(sample := scored_sample(example.row, whole.token_ids))
                sample.group, sample.preferred, sample.target = group, side, example.target or 0.0
        return Batch(samples, RewardObjective(self.options.center_rewards_coefficient))


class ClassStage(OfflineStage):
    headline = "accuracy"

    def batch_of(self, examples: list[Example], held_out: bool = False) -> Batch:
        samples = [scored_sample(e.row, e.samples[-1].token_ids) for e in examples]
        for sample, example in zip(samples, examples, strict=True):
            sample.target = self.model.renderer.labels.index(example.target)
        return Batch(samples, ClassObjective())
