"""Which weights are trained, and how."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from strop.options.base import OneOrMany, OnlyFor, Options
from strop.options.data import IMITATION

LORA, FREEZE, PREFIX = (OnlyFor("tuner_type", name) for name in ("lora", "freeze", "prefix"))


def _split_at_commas(names: list[str]) -> list[str]:
    return [part.strip() for name in names for part in name.split(",") if part.strip()]


def _as_bits(value: Any) -> Any:
    return {"4": 4, "8": 8, "none": None}.get(value, value) if isinstance(value, str) else value


Names = Annotated[list[str], OneOrMany, AfterValidator(_split_at_commas)]


class QuantizationOptions(Options):
    """Quantization"""

    quantization_bit: Annotated[Literal[4, 8] | None, BeforeValidator(_as_bits)] = None
    """Hold the frozen linear layers in 4 or 8 bits, with bitsandbytes. With LoRA, this is QLoRA."""


class TuningOptions(QuantizationOptions):
    """Tuning method"""

    tuner_type: Literal["lora", "full", "freeze", "prefix"] = "lora"
    """Train a LoRA adapter, all weights, some layers, or a prefix of keys and values."""
    lora_rank: Annotated[PositiveInt, LORA] = 16
    """The rank of a new adapter."""
    lora_alpha: Annotated[PositiveFloat | None, LORA] = None
    """The adapter's output is scaled by alpha / rank. By default, twice the rank."""
    lora_target: Annotated[Names, LORA] = ["all"]
    """The layers of a new adapter, by the end of their names. `all` is every linear layer and MoE
    expert, but neither the output layer nor an MoE router."""
    additional_target: Annotated[Names, LORA] = []
    """Modules that are trained whole and saved with a new adapter, such as `lm_head`."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1), LORA, IMITATION] = 0.0
    """The share of the adapter's inputs that are dropped in training."""
    use_rslora: Annotated[bool, LORA] = False
    """rsLoRA: scale the adapter's output by alpha / sqrt(rank)."""
    use_dora: Annotated[bool, LORA] = False
    """DoRA: also learn the length of each weight row. It is slower than LoRA."""
    loraplus_lr_ratio: Annotated[PositiveFloat | None, LORA] = None
    """LoRA+: the B matrices learn this many times as fast as the A matrices."""
    create_new_adapter: Annotated[bool, LORA] = False
    """Freeze the model's adapter, and train a new one above it. Both are saved as one."""
    freeze_trainable_layers: Annotated[int, FREEZE] = 2
    """Train this many of the last layers or, if it is negative, of the first."""
    freeze_trainable_modules: Annotated[Names, FREEZE] = ["all"]
    """The parts of those layers that are trained, such as `mlp` or `self_attn`."""
    freeze_extra_modules: Annotated[Names, FREEZE] = []
    """Modules outside the layers that are trained too, such as `norm` or `lm_head`."""
    num_virtual_tokens: Annotated[PositiveInt, PREFIX] = 20
    """The length of a new prefix."""
    neftune_noise_alpha: Annotated[NonNegativeFloat | None, IMITATION] = None
    """NEFTune: in training, add uniform noise of up to alpha / sqrt(length x width) to the
    embeddings."""
    upcast_layernorm: bool = False
    """Keep the norms' weights, and compute the norms, in float32."""

    @model_validator(mode="after")
    def _quantized_weights_are_frozen(self) -> Self:
        if self.quantization_bit and self.tuner_type in ("full", "freeze"):
            raise ValueError("quantization_bit needs tuner_type lora or prefix")
        return self
