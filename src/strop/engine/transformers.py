"""Transformers' `generate`, for models that the built-in engine can't run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from strop.engine.protocol import Engine
from strop.engine.sampler import sample_next
from strop.engine.sequence import Sequence
from strop.errors import StropError
from strop.model import Model
from strop.options import EngineOptions


class TransformersEngine(Engine):
    """Transformers keeps the model's state. Strop's sampler still picks every token."""

    def __init__(self, model: Model, options: EngineOptions) -> None:
        if model.prefix:
            raise StropError("Only the built-in engine runs a prefix. Use infer_backend auto.")
        super().__init__(model, options)
        self.waiting: list[Sequence] = []

    def update_weights(self) -> None:
        """Nothing outlives a step here, so there is nothing to drop."""

    def _start(self, groups: list[list[Sequence]]) -> None:
        self.waiting += [sequence for group in groups for sequence in group]

    def _cancel(self, sequences: set[Sequence]) -> None:
        self.waiting = [s for s in self.waiting if s not in sequences and not s.completion]

    @torch.no_grad()
    def _step(self) -> None:
        self._cancel(set())
        if not self.waiting:
            return
        # Equal lengths only: padding would leak into recurrent state.
        length = len(self.waiting[0].token_ids)
        batch = [s for s in self.waiting if len(s.token_ids) == length][
            : self.options.max_batch_size
        ]

        def choose(_: Tensor, scores: Tensor) -> Tensor:
            rows = [row for row, sequence in enumerate(batch) if not sequence.completion]
            if rows:
                sample_next(self.model, [batch[row] for row in rows], scores[rows].float())
            chosen = torch.tensor([[sequence.token_ids[-1]] for sequence in batch])
            return torch.zeros_like(scores).scatter_(1, chosen.to(scores.device), 1)

        def finished(token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return token_ids.new_full(
                [len(batch)], all(s.completion for s in batch), dtype=torch.bool
            )

        prompts = torch.tensor([sequence.token_ids for sequence in batch], device=self.model.device)
        with _own_attention(self.model.network):
            self.model.network.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=max(sequence.max_length for sequence in batch) - length,
                do_sample=False,
                logits_processor=[choose],
                stopping_criteria=[finished],
            )


@contextmanager
def _own_attention(network: Any) -> Iterator[None]:
    """Unplugs Strop's attention, if the model trains with it."""
    plugged = network.config._attn_implementation == "strop"
    if plugged:
        network.set_attn_implementation("eager")
    try:
        yield
    finally:
        if plugged:
            network.set_attn_implementation("strop")
