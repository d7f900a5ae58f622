"""LoRA dropout and NEFTune. What they draw depends on a seed, never on a global generator."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class NoisyPass(NamedTuple):
    seed: int  # the step's
    number: int  # among the step's forward passes
    length: float  # of the batch's samples, on average


# Set for one forward pass. Gradient checkpointing recomputes in a copy of that pass's context.
_current: ContextVar[NoisyPass | None] = ContextVar("noisy_pass", default=None)


@contextmanager
def noisy(forward_pass: NoisyPass | None) -> Iterator[None]:
    token = _current.set(forward_pass)
    try:
        yield
    finally:
        _current.reset(token)


def _generator(forward_pass: NoisyPass, site: int, device: torch.device) -> torch.Generator:
    words = np.random.SeedSequence([forward_pass.seed % 2**64, forward_pass.number, site])
    return torch.Generator(device).manual_seed(int(words.generate_state(1, np.uint64)[0]))


class SeededDropout(nn.Module):
    def __init__(self, share: float, site: int) -> None:
        super().__init__()
        self.share, self.site = share, site

    def mask(self, x: Tensor) -> Tensor | None:
        """What to multiply by. None outside a noisy pass."""
        if (forward_pass := _current.get()) is None:
            return None
        generator = _generator(forward_pass, self.site, x.device)
        kept = x.new_empty(x.shape).bernoulli_(1 - self.share, generator=generator)
        return kept.div_(1 - self.share)

    def forward(self, x: Tensor) -> Tensor:
        return x if (mask := self.mask(x)) is None else x * mask


def add_dropout(network: nn.Module, share: float) -> None:
    layers: list[Any] = [module for module in network.modules() if hasattr(module, "lora_A")]
    for site, layer in enumerate(layers, start=1):
        layer.training = True  # or DoRA would skip its dropout
        for name in layer.lora_dropout:
            layer.lora_dropout[name] = SeededDropout(share, site)


def add_neftune(network: Any, alpha: float) -> None:
    network.get_input_embeddings().register_forward_hook(partial(_jitter, alpha))


def _jitter(alpha: float, layer: nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
    if (forward_pass := _current.get()) is None:
        return embedded
    bound = alpha / (forward_pass.length * embedded.shape[-1]) ** 0.5
    generator = _generator(forward_pass, 0, embedded.device)
    return embedded + torch.empty_like(embedded).uniform_(-bound, bound, generator=generator)
