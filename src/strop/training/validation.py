"""Scores the held-out rows, and keeps track of the best step."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from strop.data.dataset import Dataset, Example
from strop.data.encoder import Encoder
from strop.data.sample import make_sample
from strop.errors import StropError, suggestion
from strop.options import TrainOptions
from strop.rl.rollouts import Collector, Generation
from strop.training.passes import Means, run_batch
from strop.training.stages import BaseStage, OfflineStage
from strop.training.stages.policy import sampling_of

CHUNK_ROWS = 256


@dataclass(frozen=True)
class Findings:
    metrics: dict[str, Any]
    completions: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Validation:
    stage: BaseStage
    data: Dataset
    names: list[str]  # of the datasets that its rows come from
    extra: Collector | None  # for `eval_metrics`

    def run(self) -> Findings:
        stage = self.stage
        report = Findings(self._losses(stage) if isinstance(stage, OfflineStage) else {})
        if not (collect := stage.collect or self.extra):
            return report
        answers = self._answers(collect)
        if stage.collect:
            rollouts = answers.scored_by(stage.collect.scorer)
            report = Findings(rollouts.metrics, rollouts.records)
        if not self.extra:
            return report
        judged = answers.scored_by(self.extra.scorer)
        scores = {
            re.sub("^reward/", "metric/", n): v for n, v in judged.metrics.items() if "/" in n
        }
        return Findings(report.metrics | scores, report.completions or judged.records)

    def _losses(self, stage: OfflineStage) -> dict[str, Any]:
        overall, each = Means(), {}
        for origin in np.unique(self.data.facts["origin"]):
            indices, own = np.flatnonzero(self.data.facts["origin"] == origin), Means()
            for start in range(0, len(indices), CHUNK_ROWS):
                batch = stage.batch_of(
                    [self.data[i] for i in indices[start : start + CHUNK_ROWS]], True
                )
                own.include(
                    run_batch(stage.model, batch.objective, batch.samples, stage.budget, None)
                )
            overall.include(own)
            each[f"loss/{self.names[origin]}"] = own.values()["loss"]
        return overall.values() | (each if len(each) > 1 else {})

    def _answers(self, collect: Collector) -> Generation:
        """One greedy answer for each row."""
        greedy = sampling_of(self.stage.options).model_copy(update={"n": 1, "temperature": 0.0})
        return collect.generate(self._prompts(), greedy)

    def _prompts(self) -> list[Example]:
        if self.stage.options.samples_answers:
            return list(self.data)
        encode = Encoder(self.stage.model.renderer, self.stage.options).prompt_ids
        return [
            replace(e, samples=[make_sample(e.row, encode(e.conversation), [])]) for e in self.data
        ]


@dataclass
class Best:
    step: int | None = None
    value: float | None = None
    validations_since: int = 0

    def consider(self, step: int, metrics: dict[str, Any], options: TrainOptions) -> None:
        """Step 0 only checks the metric's name: there is no model of it to keep."""
        given = options.metric_for_best_model or ("reward" if options.samples_answers else "loss")
        name = given.removeprefix("eval_")  # as Transformers has it
        if name not in metrics:
            raise StropError(
                f"metric_for_best_model should be one of {', '.join(metrics)}, not '{given}'."
                + suggestion(name, metrics)
            )
        if not step:
            return
        rises = (
            "loss" not in name if options.greater_is_better is None else options.greater_is_better
        )
        value = metrics[name]
        is_number = value is not None and np.isfinite(value)
        if is_number and (
            self.value is None or (value > self.value if rises else value < self.value)
        ):
            self.step, self.value, self.validations_since = step, value, 0
        else:
            self.validations_since += 1
