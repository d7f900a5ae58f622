from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from strop.options.base import JsonObject, Options, PathText
from strop.options.data import DataOptions, TokenizerOptions
from strop.options.engines import TITLES, OutsideOptions
from strop.options.progress import CheckpointOptions, ValidationOptions
from strop.options.reporting import ReportOptions
from strop.options.rewards import RewardOptions
from strop.options.sampling import RL
from strop.options.scaling import RankOptions, SamplerOptions
from strop.options.stages import DpoLoss, GrpoLoss, PolicyOptions, PreferenceOptions, RolloutOptions
from strop.options.tuning import QuantizationOptions, TuningOptions

Share = Annotated[float, Field(ge=0, lt=1)]
Backend = Literal["auto", "builtin", "transformers", "vllm", "sglang", "lmdeploy"]
_SHAPE_GREEDY_ANSWERS = """
    stop min_new_tokens repetition_penalty presence_penalty frequency_penalty int8_weights
    max_batch_size max_step_tokens kv_cache_tokens speculative_model num_speculative_tokens
"""
Scheduler = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]


class ModelOptions(QuantizationOptions, TokenizerOptions):
    """Hardware"""

    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The precision of the computation. `auto` is bfloat16 where that is faster, and otherwise
    float32."""
    device: str = "auto"
    """`auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if device not in ("auto", "cpu", "mps", "cuda") and not (
            device.startswith("cuda:") and device[5:].isdecimal()
        ):
            raise ValueError("should be auto, cpu, mps, cuda or cuda:N")
        return device


class EngineOptions(OutsideOptions, ModelOptions):
    """Engine"""

    infer_backend: Annotated[Backend, RL] = "auto"
    """What generates text. `auto` is the built-in engine if it can run the model."""
    max_batch_size: Annotated[PositiveInt, RL] = 256
    """The most sequences that are generated at once."""
    max_step_tokens: Annotated[PositiveInt, RL] = 2048
    """The most tokens in one forward pass of the engine. Longer prompts are read in chunks."""
    kv_cache_tokens: Annotated[PositiveInt | None, RL] = None
    """The size of the KV cache. By default, chosen from free memory."""
    speculative_model: Annotated[PathText | None, RL] = None
    """Guess several tokens a step, which leaves the output as it is: `ngram` looks them up in the
    text so far, and a smaller model with the same tokenizer drafts them."""
    num_speculative_tokens: Annotated[PositiveInt, RL] = 5
    """The most tokens that are guessed for a sequence in one step."""
    int8_weights: Annotated[bool, RL] = False
    """Generate with weights rounded to 8 bits. On x86 it speeds up small batches, at a small cost
    in quality."""

    @property
    def is_outside(self) -> bool:
        """Whether the engine is another project's, with weights of its own."""
        return self.infer_backend in TITLES

    @property
    def sequences_at_once(self) -> int:
        """Over all the engine's copies of the model."""
        if self.infer_backend == "vllm":
            return (self.vllm_max_num_seqs or self.max_batch_size) * self.vllm_data_parallel_size
        return self.max_batch_size * (self.sglang_dp_size if self.infer_backend == "sglang" else 1)

    def step_tokens_as(self, argument: str) -> dict[str, int]:
        """For an outside engine, which otherwise keeps its own default."""
        is_chosen = self.max_step_tokens != EngineOptions.model_fields["max_step_tokens"].default
        return {argument: self.max_step_tokens} if is_chosen else {}

    def for_engine(self) -> "EngineOptions":
        """Without those of training, which would make a loaded model trainable."""
        own = {name: getattr(self, name) for name in EngineOptions.model_fields}
        return EngineOptions.model_construct(**own)


class OptimizerOptions(Options):
    """Optimizer (AdamW)"""

    learning_rate: NonNegativeFloat | None = None
    """The peak learning rate. With LoRA, by default 1e-4 for pt, sft and rm, and 5e-5 for the other
    stages. In full and freeze tuning, 1e-5 and 1e-6. A prefix gets ten times LoRA's."""
    lr_scheduler_type: Scheduler = "linear"
    """The learning rate's schedule, as in Transformers."""
    lr_scheduler_kwargs: JsonObject = {}
    """The schedule's own settings, as a JSON object."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises from 0."""
    warmup_ratio: Share = 0.0
    """The same as a share of all steps, if `warmup_steps` is 0."""
    weight_decay: NonNegativeFloat = 0.0
    """Applies to matrices, not to biases and norms."""
    adam_beta1: Share = 0.9
    """The decay of the gradient's running mean."""
    adam_beta2: Share = 0.999
    """The decay of the squared gradient's running mean."""
    adam_epsilon: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""


class TrainOptions(
    RankOptions,
    ReportOptions,
    CheckpointOptions,
    ValidationOptions,
    SamplerOptions,
    PolicyOptions,
    RewardOptions,
    RolloutOptions,
    PreferenceOptions,
    OptimizerOptions,
    TuningOptions,
    EngineOptions,
    DataOptions,
):
    """Training"""

    output_dir: Annotated[PathText, Field(min_length=1)] | None = None
    """The run folder. By default, a new one under `runs/`."""
    overwrite_output_dir: bool = False
    """If `output_dir` holds an earlier run, move that aside instead of stopping."""
    dry_run: bool = False
    """Train nothing and write nothing. Report the run's size, its memory and time on this
    hardware, and in RL a few sampled groups with their rewards."""
    num_train_epochs: PositiveFloat = 1.0
    """Passes over the data."""
    max_steps: PositiveInt | None = None
    """Optimizer steps. Overrides `num_train_epochs`."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens per forward and backward pass. It changes memory use, never the update. By default,
    chosen for the hardware."""
    gradient_checkpointing: bool | None = None
    """Recompute activations instead of keeping them. By default, on when memory calls for it."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        losses = {"dpo": get_args(DpoLoss), "grpo": get_args(GrpoLoss)}.get(self.stage)
        if losses and self.loss_type not in (None, *losses):
            raise ValueError(f"loss_type for {self.stage} is one of {', '.join(losses)}")
        if self.stage in ("dpo", "kto") and self.beta == 0:
            raise ValueError(f"{self.stage} learns nothing with a beta of 0")
        if self.resume and not self.output_dir:
            raise ValueError("resume needs the run's folder as output_dir")
        picks_best = self.load_best_model_at_end or self.early_stopping_patience
        if (picks_best or self.eval_metrics) and not (self.val_size or self.val_dataset):
            raise ValueError(
                "eval_metrics, early stopping and the best model need val_size or val_dataset"
            )
        if self.eval_metrics and (self.gives_scores or self.stage == "pt"):
            raise ValueError("eval_metrics needs prompts, and a model that writes answers")
        if self.samples_answers:
            self._check_rollouts()
        elif self.reward_funcs or self.reward_model:
            raise ValueError(f"A reward needs stage grpo or ppo. In {self.stage}, use eval_metrics")
        return self

    def applies(self, name: str) -> bool:
        writes_answers = bool(self.eval_metrics) and not self.samples_answers
        return (writes_answers and name in _SHAPE_GREEDY_ANSWERS.split()) or super().applies(name)

    def _check_rollouts(self) -> None:
        if not (self.reward_funcs or self.reward_model or self.environment):
            raise ValueError(
                f"stage {self.stage} needs reward_funcs, a reward_model or an environment"
            )
        if self.temperature == 0 or self.top_k == 1:
            raise ValueError("RL can't learn from greedy samples: raise temperature and top_k")
        if self.min_new_tokens > self.max_completion_length:
            raise ValueError("min_new_tokens is above max_completion_length")
        if self.async_generate and self.vllm_mode != "server":
            raise ValueError("async_generate needs vllm_mode server, and `strop rollout`")
        if self.infer_backend in ("sglang", "lmdeploy"):
            raise ValueError(
                f"infer_backend {self.infer_backend} is for inference only. Rollouts come from "
                "the built-in engine or from vllm"
            )
        if self.infer_backend == "vllm" and self.tuner_type == "prefix":
            raise ValueError("vLLM can't sample with a prefix: leave infer_backend out")
        copies = self.vllm_pipeline_parallel_size * self.vllm_data_parallel_size
        if copies > 1 and self.applies("vllm_data_parallel_size"):
            raise ValueError(
                "vllm_pipeline_parallel_size and vllm_data_parallel_size are for `strop rollout`: "
                "a colocated vLLM has only vllm_tensor_parallel_size"
            )
        needs_group = self.stage == "grpo" and self.advantage_estimator != "reinforce_plus_plus"
        if needs_group and self.num_generations == 1:
            raise ValueError(
                "GRPO compares a prompt's completions: num_generations should be 2 or more"
            )

    @property
    def default_learning_rate(self) -> float:
        imitates = self.stage in ("pt", "sft", "rm")
        if self.tuner_type in ("full", "freeze"):
            return 1e-5 if imitates else 1e-6
        return (1e-4 if imitates else 5e-5) * (10 if self.tuner_type == "prefix" else 1)

    def stage_defaults(self) -> dict[str, Any]:
        """The values of options that were left out, where they depend on others."""
        betas = {"dpo": 2.0 if self.loss_type == "simpo" else 0.1, "kto": 0.1, "ppo": 0.05}
        scales = {"grpo": "group", "rloo": "none", "reinforce_plus_plus": "batch"}
        return {
            "learning_rate": self.default_learning_rate,
            "beta": betas.get(self.stage, 0.0),
            "loss_type": "sigmoid" if self.stage == "dpo" else "dapo",
            "num_generations": 1 if self.stage == "ppo" else 8,
            "epsilon_high": 5.0 if self.loss_type == "cispo" else self.epsilon,
            "scale_rewards": "none"
            if self.loss_type == "dr_grpo"
            else scales[self.advantage_estimator],
        }
