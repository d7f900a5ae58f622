"""Which weights are trained, and how."""

from typing import Annotated, Literal

from pydantic import PositiveFloat, PositiveInt

from strop.options.base import OnlyFor, Options

LORA = OnlyFor("tuner_type", "lora")


class TuningOptions(Options):
    """Tuning method"""

    tuner_type: Literal["lora", "full"] = "lora"
    """Train a LoRA adapter on all linear layers, or all weights."""
    lora_rank: Annotated[PositiveInt, LORA] = 16
    """The rank of a new adapter."""
    lora_alpha: Annotated[PositiveFloat | None, LORA] = None
    """The adapter's output is scaled by alpha / rank. By default, twice the rank."""
    loraplus_lr_ratio: Annotated[PositiveFloat | None, LORA] = None
    """LoRA+: the B matrices learn this many times as fast as the A matrices."""
