"""What differs between stages: where a step's samples come from, and how the model is scored."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from strop.data.dataset import Batches, Dataset
from strop.data.sample import Sample
from strop.engine import engine_for
from strop.model import Model
from strop.objectives.grpo import GrpoObjective
from strop.objectives.protocol import Objective
from strop.objectives.sft import SftObjective
from strop.options import SamplingOptions, TrainOptions
from strop.options.sampling import DistributionOptions
from strop.rl.rollouts import collect
from strop.rl.scoring import Scorer
from strop.training.passes import run_batch


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    metrics: dict[str, Any] = field(default_factory=dict)
    completions: list[dict[str, Any]] = field(default_factory=list)


class Stage(Protocol):
    objective: Objective
    headline: str  # the metric to watch

    def batches(self) -> Iterator[Batch]:
        """One for each step, made only when asked for."""

    def validate(self) -> Batch | None:
        """Scores on the validation set, if there is one."""


class SftStage:
    headline = "loss"

    def __init__(
        self, model: Model, options: TrainOptions, data: Batches, validation: Dataset
    ) -> None:
        self.model, self.options, self.data = model, options, data
        self.validation = [sample for example in validation for sample in example.samples]
        self.objective: Objective = SftObjective()

    def batches(self) -> Iterator[Batch]:
        for examples in self.data:
            yield Batch([sample for example in examples for sample in example.samples])

    def validate(self) -> Batch | None:
        if not self.validation:
            return None
        budget = self.options.micro_batch_tokens or 1
        return Batch(
            [], run_batch(self.model, self.objective, self.validation, budget, backward=False)
        )


class GrpoStage:
    def __init__(
        self,
        model: Model,
        options: TrainOptions,
        data: Batches,
        validation: Dataset,
        scorer: Scorer,
    ) -> None:
        self.model, self.options, self.data, self.validation = model, options, data, validation
        self.headline = (
            f"reward/{next(iter(scorer.functions))}" if len(scorer.functions) == 1 else "reward"
        )
        self.scorer, self.engine = scorer, engine_for(model, options)
        self.objective: Objective = GrpoObjective(
            options.epsilon, options.beta, options.importance_sampling_cap
        )
        # The reference is the policy that the run starts from, adapter and all.
        self.reference = model.weights.snapshot() if options.beta else None
        self.sampling = SamplingOptions(
            **{name: getattr(options, name) for name in DistributionOptions.model_fields},
            n=options.num_generations,
            max_new_tokens=options.max_completion_length,
        )
        scorer.trainer_state.max_steps = options.max_steps

    def batches(self) -> Iterator[Batch]:
        state = self.scorer.trainer_state
        for examples in self.data:
            seed = self.options.seed << 32 | state.global_step
            sampling = self.sampling.model_copy(update={"seed": seed})
            rollouts = collect(self.engine, self.scorer, examples, sampling)
            self._add_fixed_logprobs(list(filter(self.objective.has_gradient, rollouts.samples)))
            metrics, records = rollouts.metrics | {"logprob_gap": 0.0}, rollouts.records
            for _ in range(self.options.num_iterations):
                state.global_step += 1
                yield Batch(rollouts.samples, metrics, records)
                metrics, records = metrics | {"rollout_seconds": 0.0}, []

    def validate(self) -> Batch | None:
        """One greedy answer for each row."""
        if not len(self.validation):
            return None
        greedy = self.sampling.model_copy(update={"n": 1, "temperature": 0.0})
        rollouts = collect(self.engine, self.scorer, list(self.validation), greedy)
        return Batch([], rollouts.metrics, rollouts.records)

    def _add_fixed_logprobs(self, samples: list[Sample]) -> None:
        budget = self.options.micro_batch_tokens or 1
        if self.reference is not None:
            with self.model.weights.swapped(self.reference):
                for sample, found in zip(
                    samples, self.model.logprobs(samples, budget), strict=True
                ):
                    sample.reference_logprobs = found
        if self.options.num_iterations > 1:
            for sample, found in zip(samples, self.model.logprobs(samples, budget), strict=True):
                sample.old_logprobs = found
