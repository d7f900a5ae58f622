"""What a trainer sends to an engine that has weights of its own."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class WeightUpdate:
    """It holds all that differs from the base model, so it needs no earlier update."""

    version: int
    # An adapter's adapter_config.json. Then `tensors` are those of its safetensors file.
    adapter_config: dict[str, Any] | None
    # Otherwise they are the Transformers model's parameters. They can be read once, in order, and
    # may be views of weights that the trainer changes later.
    tensors: Iterable[tuple[str, Tensor]]
