from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from strop.options.base import JsonObject, OneOrMany, OnlyFor, Options, PathText
from strop.options.data import DataOptions, TokenizerOptions
from strop.options.sampling import GRPO, DistributionOptions

LORA = OnlyFor("tuner_type", "lora")
Share = Annotated[float, Field(ge=0, lt=1)]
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


class ModelOptions(TokenizerOptions):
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


class EngineOptions(ModelOptions):
    """Engine"""

    infer_backend: Annotated[Literal["auto", "builtin", "transformers"], GRPO] = "auto"
    """What generates text. `auto` is the built-in engine if it can run the model."""
    max_batch_size: Annotated[PositiveInt, GRPO] = 256
    """The most sequences that are generated at once."""
    max_step_tokens: Annotated[PositiveInt, GRPO] = 2048
    """The most tokens in one forward pass of the engine. Longer prompts are read in chunks."""
    kv_cache_tokens: Annotated[PositiveInt | None, GRPO] = None
    """The size of the KV cache. By default, chosen from free memory."""


class TuningOptions(Options):
    """Tuning method"""

    tuner_type: Literal["lora", "full"] = "lora"
    """Train a LoRA adapter on all linear layers, or all weights."""
    lora_rank: Annotated[PositiveInt, LORA] = 16
    """The rank of a new adapter."""
    lora_alpha: Annotated[PositiveFloat | None, LORA] = None
    """The adapter's output is scaled by alpha / rank. By default, twice the rank."""


class OptimizerOptions(Options):
    """Optimizer (AdamW)"""

    learning_rate: NonNegativeFloat | None = None
    """The peak learning rate. By default 1e-4 for SFT with LoRA, a tenth of that for GRPO, and a
    tenth again for full tuning."""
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


class GrpoOptions(DistributionOptions):
    """GRPO"""

    reward_funcs: Annotated[list[str | Callable[..., Any]], OneOrMany, GRPO] = []
    """`accuracy` or `file.py:function`; in Python, also functions. Their values are added up."""
    num_generations: Annotated[int, Field(ge=2), GRPO] = 8
    """Completions per prompt."""
    max_completion_length: Annotated[PositiveInt, GRPO] = 256
    """The longest completion, in tokens."""
    beta: Annotated[NonNegativeFloat, GRPO] = 0.0
    """The weight of the KL divergence from the model that the run started with."""
    num_iterations: Annotated[PositiveInt, GRPO] = 1
    """Optimizer steps on each batch of completions."""
    epsilon: Annotated[PositiveFloat, GRPO] = 0.2
    """Clips the ratio to the policy that sampled to 1 ± epsilon."""
    importance_sampling_cap: Annotated[float, Field(ge=1), GRPO] = 2.0
    """The largest weight that corrects a token for the gap between sampler and trainer."""


class TrainOptions(GrpoOptions, OptimizerOptions, TuningOptions, EngineOptions, DataOptions):
    """Training"""

    output_dir: Annotated[PathText, Field(min_length=1)] | None = None
    """The run folder. By default, a new one under `runs/`."""
    overwrite_output_dir: bool = False
    """If `output_dir` holds an earlier run, move that aside instead of stopping."""
    num_train_epochs: PositiveFloat = 1.0
    """Passes over the data."""
    max_steps: PositiveInt | None = None
    """Optimizer steps. Overrides `num_train_epochs`."""
    eval_steps: PositiveInt | None = None
    """Steps between validations. By default, a quarter of the run."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens per forward and backward pass. It changes memory use, never the update. By default,
    chosen for the hardware."""
    gradient_checkpointing: bool | None = None
    """Recompute activations instead of keeping them. By default, on when memory calls for it."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.stage not in ("pt", "sft", "grpo"):
            raise ValueError(f"Strop trains the stages pt, sft and grpo, not {self.stage}")
        if self.dtype == "float16":
            raise ValueError("float16 gradients underflow: train in bfloat16 or float32")
        if self.stage != "grpo":
            if self.reward_funcs:
                raise ValueError(f"reward_funcs needs stage grpo, but the stage is {self.stage}")
        elif not self.reward_funcs:
            raise ValueError("stage grpo needs reward_funcs: accuracy, or file.py:function")
        elif self.temperature == 0 or self.top_k == 1:
            raise ValueError("GRPO can't learn from greedy samples: raise temperature and top_k")
        elif self.min_new_tokens > self.max_completion_length:
            raise ValueError("min_new_tokens is above max_completion_length")
        return self

    @property
    def default_learning_rate(self) -> float:
        return 10.0 ** -(4 + (self.stage == "grpo") + (self.tuner_type == "full"))
