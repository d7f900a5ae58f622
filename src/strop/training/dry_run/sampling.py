"""Samples a few completions, and works out what a whole generation takes."""

import math
import time
from dataclasses import replace

import numpy as np

from strop.data.dataset import Example
from strop.data.sample import make_sample
from strop.engine import BuiltinEngine, Request
from strop.kernels.layouts import PAGE
from strop.options import SamplingOptions
from strop.rl.sampler import Sampler

TIMED_TOKENS = 8


class SamplingTrial:
    def __init__(self, sampler: Sampler, most_sequences: int) -> None:
        """A step of the engine costs a fixed time, and some more for each sequence in it."""
        assert sampler.engine
        self.engine, self.at_once = sampler.engine, sampler.options.max_batch_size
        width = max(min(most_sequences, self.at_once), 2)
        self.engine.wake()
        _, alone, together = (self._step_seconds(count) for count in (width, 1, width))
        self._each = max(together - alone, 0) / (width - 1)
        self._fixed = max(alone - self._each, alone / 10)  # timings are noisy
        self.cache_tokens = self.engine.cache_use()[1] * PAGE

    def check_fits(self, prompt: Example, options: SamplingOptions) -> None:
        """The engine refuses a request that is too long before it computes anything."""
        with self.engine.session() as session:
            session.submit([Request(prompt.samples[0].token_ids.tolist(), options)])

    def growth(self, sampled: int, wanted: float, fill: float = 1.0) -> float:
        """How many times longer more sequences take, whose mean length is `fill` of the longest."""

        def seconds(count: float) -> float:
            return self._fixed * math.ceil(count / self.at_once) + self._each * count * fill

        return seconds(wanted) / seconds(sampled)

    def lazy_cache_bytes(self, tokens: float) -> float:
        """On a CPU, a page takes memory once it is written. Elsewhere all do from the start."""
        if not isinstance(self.engine, BuiltinEngine) or self.engine.model.device.type != "cpu":
            return 0
        return min(tokens, self.cache_tokens) / PAGE * self.engine.runner.page_bytes

    def _step_seconds(self, count: int) -> float:
        options = SamplingOptions(n=count, max_new_tokens=TIMED_TOKENS, ignore_eos=True, seed=0)
        started = time.perf_counter()
        self.engine.complete([Request([0], options)])
        return (time.perf_counter() - started) / TIMED_TOKENS


def at_full_length(prompt: Example, tokens: int, context: int, seed: int) -> Example:
    """With a made-up completion, as long as one can be."""
    ids = prompt.samples[0].token_ids
    written = np.random.default_rng(seed).choice(ids, min(tokens, context - len(ids)))
    span = len(ids), len(ids) + len(written)
    return replace(prompt, samples=[make_sample(prompt.row, np.append(ids, written), [span])])
