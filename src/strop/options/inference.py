"""The options of `strop infer`, `strop eval` and `strop chat`."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from strop.options.base import OneOrMany, Options, PathText
from strop.options.data import ReadingOptions, Sources
from strop.options.rewards import RewardOptions, RewardSpecs
from strop.options.sampling import SamplingOptions
from strop.options.scaling import ProcessOptions
from strop.options.schema import TrainOptions
from strop.options.tasks import TaskOptions

Name = Annotated[PathText, Field(min_length=1)]


class ChatOptions(SamplingOptions, TaskOptions):
    """Sampling by default"""

    temperature: Annotated[float, Field(ge=0)] | None = None  # type: ignore[assignment]
    """Divides the logits. By default 0, which is greedy, but 1 if `n`, `top_k`, `top_p` or `min_p`
    asks for sampling."""

    @property
    def sampling(self) -> SamplingOptions:
        values = {name: getattr(self, name) for name in SamplingOptions.model_fields}
        if self.temperature is None:
            values["temperature"] = float(self.truncates or self.n > self.num_beams)
        return SamplingOptions.model_construct(**values)

    def _check_beams(self) -> None:
        """Only the sampling options can clash with beams."""
        self.sampling._check_beams()


class RowOptions(Options):
    """Rows"""

    dataset: Sources = []
    """Files, folders, globs or hub datasets, in any layout that `strop train` takes."""
    val_dataset: Sources = []
    """The same, but from a folder's or a hub dataset's validation split. It wins over `dataset`."""
    val_dataset_sample: PositiveInt | None = None
    """Take this many of the rows, at random."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a row's input. By default, the model's limit."""
    truncate: bool = False
    """Cut longer inputs, instead of giving them an error. A prompt keeps its end."""


class JobOptions(ProcessOptions, RewardOptions, ReadingOptions, RowOptions, ChatOptions):
    """Results"""

    metric: RewardSpecs = []
    """What scores the responses: acc, rouge, or any of `reward_funcs`."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    """Fixes the sampling, and the choice of rows."""
    logprobs: bool = False
    """Write each response's token ids and their log-probs too."""
    write_batch_size: PositiveInt = 1
    """Write once this many rows are done. It does not change how rows are batched."""

    def as_training(self, stage: str) -> TrainOptions:
        """For readers and rewards, which take a run's options."""
        shared = {n: v for n, v in self if n in TrainOptions.model_fields and n != "task_type"}
        shared |= {"stage": stage, "max_completion_length": self.max_new_tokens}
        return TrainOptions.model_construct(**shared)


class InferOptions(JobOptions):
    """Batch inference"""

    result_path: Name | None = None
    """The JSON Lines file to write, or to go on with. By default it is in `results/`: in the run
    folder if the model is one, and otherwise in the working folder."""


class EvalOptions(JobOptions):
    """Evaluation"""

    metric: RewardSpecs = []
    """What to measure: acc, rouge, perplexity, or any of `reward_funcs`. By default a run's own
    rewards, acc for a classifier, and otherwise perplexity."""
    reward_model: Name | None = None
    """A reward model, such as a run of stage rm, that scores the responses too."""
    pass_at: Annotated[list[PositiveInt], OneOrMany] = []
    """The values of k for pass@k. By default the powers of 2 up to `n`, for scores of 0 or 1."""
    pass_threshold: float = 1.0
    """The score from which a response passes. Giving it asks for pass@k, for any scores."""
    base_model: Name | None = None
    """The model to compare with, or `none`. By default the one that a run started from, or an
    adapter's base."""
    output_dir: Name | None = None
    """The folder for responses, scores and the report. By default a new one in `results/`."""

    @model_validator(mode="after")
    def _enough_samples(self) -> Self:
        if "n" in self.model_fields_set and max(self.pass_at, default=1) > self.n:
            raise ValueError(f"pass_at {max(self.pass_at)} needs that many samples: raise n")
        if self.pass_at and self.num_beams > 1:
            raise ValueError("pass_at needs independent samples, which num_beams does not give")
        return self
