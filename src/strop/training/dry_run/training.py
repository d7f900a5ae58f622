"""Trains on a few micro-batches, for the memory of the heaviest and the time of a usual one."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from strop.data.dataset import Example
from strop.data.sample import make_sample
from strop.model import Model
from strop.model.hardware import free_memory
from strop.stream.tree import distinct_tokens, in_tree_order
from strop.training import sizing
from strop.training.loop import Loop
from strop.training.passes import run_batch

MOST_MICRO_BATCHES = 2  # of the device's default size, in one trial


class Pace(NamedTuple):
    """In seconds."""

    preparing: float  # a computed token's passes without gradients, such as the reference's
    training: float  # its forward and backward pass
    updating: float  # the optimizer's step


class TrainingTrial:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.stage, self.model = loop, loop.stage, loop.model
        self.unmeasured = 0.0  # bytes that the run needs, and the trial has done without
        free, state = free_memory(self.model.device), sizing.optimizer_bytes(self.model)
        self._updates = state < free * sizing.ACTIVATION_SHARE
        if self._updates:
            self._update()  # from a run's second step on, the moments are there
            free -= state
        else:
            self.unmeasured += state * 2 / 3  # a backward pass makes the gradients
        checkpoints = bool(loop.options.gradient_checkpointing)
        self._token_bytes = sizing.activation_bytes_per_token(self.model, checkpoints)
        usual = MOST_MICRO_BATCHES * sizing.micro_batch_tokens(self.model.device)
        self.most_tokens = max(min(usual, int(free / self._token_bytes / 2)), 16)

    def run_heaviest(self, examples: list[Example]) -> None:
        """They are those of the heaviest step, with the longest first."""
        longest = computed_tokens(self.model, examples[:1])
        some = self.leading(examples, self.stage.budget + longest)
        self._train(some)
        at_once = min(max(self.stage.budget, longest), computed_tokens(self.model, examples))
        self.unmeasured += max(at_once - computed_tokens(self.model, some), 0) * self._token_bytes

    def pace(self, examples: list[Example]) -> Pace:
        some = self.leading(examples, self.most_tokens)
        (preparing, training, updating), count = (
            self._train(some),
            computed_tokens(self.model, some),
        )
        return Pace(preparing / count, training / count, updating)

    def leading(self, examples: Iterable[Example], tokens: int) -> list[Example]:
        """The first that reach so many tokens, within what a trial may take."""
        some: list[Example] = []
        for example in examples:
            some.append(_shortened(example, self.most_tokens))
            if computed_tokens(self.model, some) >= min(tokens, self.most_tokens):
                break
        return some

    def _train(self, examples: list[Example]) -> Pace:
        started = self._now()
        batch = self.stage.trial_batch(examples)
        prepared = self._now()
        with self.model.noise(self.loop.options.seed):
            run_batch(self.model, batch.objective, batch.samples, self.stage.budget)
        trained = self._now()
        self._update()
        return Pace(prepared - started, trained - prepared, self._now() - trained)

    def _update(self) -> None:
        if self._updates:
            self.loop.optimizer.step(learning_rate=0.0, loss=0.0)

    def _now(self) -> float:
        if self.model.device.type != "cpu":
            torch.accelerator.synchronize(self.model.device)
        return time.perf_counter()


def computed_tokens(model: Model, examples: list[Example]) -> int:
    """A shared prefix counts once, on a path that shares it."""
    samples = [sample for example in examples for sample in example.samples]
    if model.decoder.uses_attend:
        return distinct_tokens(in_tree_order(samples))
    return sum(len(sample.inputs) for sample in samples)


def _shortened(example: Example, tokens: int) -> Example:
    length = max(tokens // len(example.samples), 2)
    samples = [
        make_sample(s.row, s.token_ids[:length], [(length // 2, length)], s.preferred)
        if len(s.token_ids) > length
        else s
        for s in example.samples
    ]
    return replace(example, samples=samples)
