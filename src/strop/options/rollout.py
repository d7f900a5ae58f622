"""`strop rollout`: an engine that a trainer elsewhere samples from and updates."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from strop.options.schema import EngineOptions
from strop.options.serving import ListenOptions

# What the server and its client must agree on.
PROTOCOL = 1
BASE_WEIGHTS = "base"  # the name of the weights before any update
BUCKET_BYTES = 2**26

_SIZES = "tensor_parallel_size", "data_parallel_size", "max_model_len", "gpu_memory_utilization"


class RolloutServerOptions(ListenOptions, EngineOptions):
    """Rollout server"""

    tensor_parallel_size: PositiveInt = 1
    """The GPUs that one copy of the model is split between. Above 1, it needs vLLM."""
    data_parallel_size: PositiveInt = 1
    """The copies of the model, each on devices of its own, that share the prompts."""
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a prompt and its completion. By default, the model's context."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of a device's memory for the weights and the KV cache."""
    max_body_bytes: Annotated[int, Field(ge=2**23)] = 2**26
    """A larger JSON request gets a 413."""

    @property
    def engine_processes(self) -> int:
        """vLLM starts its own copies."""
        return 1 if self.infer_backend == "vllm" else self.data_parallel_size

    @model_validator(mode="before")
    @classmethod
    def _either_spelling(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = dict(values)
        for name in _SIZES:
            given = [values.pop(key) for key in (name, f"vllm_{name}") if key in values]
            if len(set(map(str, given))) > 1:
                raise ValueError(f"{name} and vllm_{name} are one option. Give it once")
            if given:
                values[name] = given[0]
                if values.get("infer_backend") == "vllm":
                    values[f"vllm_{name}"] = given[0]
        return values

    @model_validator(mode="after")
    def _engine_can_do_it(self) -> Self:
        if self.infer_backend not in ("auto", "builtin", "transformers", "vllm"):
            raise ValueError(f"infer_backend {self.infer_backend} takes no updates from a trainer")
        if self.tensor_parallel_size > 1 and self.infer_backend != "vllm":
            raise ValueError(
                "The built-in engine can't split a model between devices. Use infer_backend vllm "
                "with tensor_parallel_size, or data_parallel_size for a copy on each device"
            )
        return self
