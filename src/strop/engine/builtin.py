"""Continuous batching over a paged KV cache, on the trainer's own weights."""

import time
from itertools import accumulate, compress

import numpy as np
import psutil
import torch

from strop.engine.beams import search_beams
from strop.engine.local import LocalEngine
from strop.engine.runner import Runner
from strop.engine.sampler import Draw, sample_next
from strop.engine.scheduler import Scheduler, Span
from strop.engine.sequence import Sequence
from strop.engine.speculation import Drafter, Guesser, Speculation, look_up
from strop.errors import StropError
from strop.kernels.layouts import PAGE, pages_for
from strop.kernels.transfers import to_device
from strop.model import Model
from strop.model.hardware import free_memory, give_memory_back
from strop.model.updates import WeightUpdate
from strop.options import EngineOptions

CACHE_SHARE = {"cuda": 0.7, "cpu": 0.25, "mps": 0.25}  # of free memory
MOST_CACHE_SHARE = 0.9  # whatever is asked for, since activations need room too


class BuiltinEngine(LocalEngine):
    def __init__(
        self, model: Model, options: EngineOptions, draft: Model | None = None, sharers: int = 1
    ) -> None:
        """`sharers` is how many engines divide the memory for caches."""
        super().__init__(model, options)
        self._draft, self._sharers = draft, sharers
        self._memory_share: float | None = None
        self._draw: Draw | None = None  # whose tokens the host has not seen yet
        # Then the next pass is scheduled and started while the device is busy with this one.
        self.overlaps = model.device.type == "cuda" and not options.speculative_model
        self.scheduler = Scheduler(0, options.max_batch_size, options.max_step_tokens)
        self._adopt()

    @property
    def longest(self) -> int:
        return min(super().longest, self.scheduler.pool.capacity * PAGE - self.model.virtual_tokens)

    def cache_use(self) -> tuple[int, int]:
        pool = self.scheduler.pool
        return pool.capacity - pool.free, pool.capacity

    def update_weights(self) -> None:
        with self._lock:
            self._restart(self.scheduler.pool.capacity)

    def load_weights(self, update: WeightUpdate) -> None:
        with self._lock:
            super().load_weights(update)
            self.wake()  # an earlier update may have failed with the cache released

    def wake(self) -> None:
        super().wake()
        if not self.scheduler.pool.capacity:
            self._resize_cache(self._cache_pages())

    def limit_memory(self, share: float | None, sharers: int) -> None:
        """`sharers` engines take this share of the device's memory, for weights and caches."""
        self._memory_share, self._sharers = share, sharers
        self._release_cache()
        self.wake()

    def cache_tokens(self, to_come: int) -> int:
        """The size that the cache may have, once these further bytes are in use."""
        return self._cache_pages(to_come) * PAGE

    def _require_runnable(self, model: Model) -> None:
        if not model.decoder.uses_attend:
            raise StropError("The built-in engine can't run this. Use infer_backend transformers.")

    def _release_cache(self) -> None:
        self._resize_cache(0)
        give_memory_back()

    def _adopt(self) -> None:
        model, options = self.model, self.options
        self.runner = Runner(model, model.virtual_tokens, options.max_batch_size)
        self._runners = [self.runner]
        guesser: Guesser = look_up
        if self._draft:
            self._runners.append(Runner(self._draft, model.virtual_tokens, options.max_batch_size))
            guesser = Drafter(self._runners[1], model.vocabulary, options.max_step_tokens)
        self.speculation = (
            Speculation(guesser, options.num_speculative_tokens)
            if options.speculative_model
            else None
        )
        self.scheduler.pool.virtual = model.virtual_tokens
        self._resize_cache(self._cache_pages())

    def _resize_cache(self, pages: int) -> None:
        with self._lock:
            for runner in self._runners:
                runner.allocate(pages)
            self._restart(pages)

    def _restart(self, pages: int) -> None:
        for runner in self._runners:
            runner.replays.doubt()
        self.scheduler.restart(pages)
        self._version, self._draw = self.model.weights.version.number, None

    def _cache_pages(self, to_come: int = 0) -> int:
        if self.options.kv_cache_tokens:
            return pages_for(self.options.kv_cache_tokens)
        longest = self.renderer.context_length + self.model.virtual_tokens
        ever_needed = self.options.max_batch_size * pages_for(longest)
        page_bytes = sum(runner.page_bytes for runner in self._runners)
        return max(1, min(int(self._cache_bytes(to_come)) // page_bytes, ever_needed, 2**17))

    def _cache_bytes(self, to_come: int) -> float:
        device, share = self.model.device, self._memory_share
        if share is None:
            return (free_memory(device) - to_come) * CACHE_SHARE[device.type] / self._sharers
        is_cuda = device.type == "cuda"
        total = torch.cuda.mem_get_info(device)[1] if is_cuda else psutil.virtual_memory().total
        weights = sum(parameter.nbytes for parameter in self.model.network.parameters())
        if (left := share * total / self._sharers - weights) <= 0:
            raise StropError(f"The weights alone take more than gpu_memory_utilization {share}.")
        return min(left, MOST_CACHE_SHARE * free_memory(device) / self._sharers)

    def _start(self, groups: list[list[Sequence]]) -> None:
        room = self.longest
        searches = [group for group in groups if group[0].options.num_beams > 1]
        sampled = [group for group in groups if group[0].options.num_beams == 1]
        if searches and self.options.int8_weights:
            raise StropError("num_beams can't be used with int8_weights.")
        longest = max((group[0].max_length for group in sampled), default=0)
        if longest > room:
            raise StropError(
                f"A prompt and its completion can reach {longest} tokens, but the KV cache holds "
                f"{room}. Ask for fewer new tokens, or raise kv_cache_tokens."
            )
        for group in searches:
            search_beams(self.model, group)
        for group in sampled:
            self.scheduler.add(group)

    def _cancel(self, sequences: set[Sequence]) -> None:
        self.scheduler.cancel(sequences)

    @torch.no_grad()
    def _step(self) -> None:
        if self._version != self.model.weights.version.number:
            self.update_weights()
        try:
            self._advance()
        except BaseException:
            self.update_weights()  # pages were offered for reuse, but may not have been written
            raise

    def _advance(self) -> None:
        spans = self.scheduler.schedule()
        if not spans:
            return
        length = self.scheduler.pool.length
        is_ready = [span.end == length(span.sequence) for span in spans]
        decodes = all(span.end - span.start == 1 and not span.sequence.siblings for span in spans)
        if self.speculation and decodes and all(is_ready):
            self._speculate(self.speculation, spans)
            return
        logits = self.runner.logits(spans, list(map(int, is_ready)))
        self._finish_draw()
        leaders = [span.sequence for span in compress(spans, is_ready)]
        if all(leader.completion for leader in leaders):
            return
        sequences = [member for leader in leaders for member in (leader, *leader.siblings)]
        if len(sequences) > len(leaders):
            rows = np.repeat(range(len(leaders)), [1 + len(one.siblings) for one in leaders])
            logits = logits[to_device(rows, logits.device)]
        draw = Draw(self.model, sequences, logits)
        if self.overlaps and any(len(s.token_ids) + 1 < s.max_length for s in sequences):
            self._draw = draw
            self.runner.expect(draw.tokens)
        else:
            draw.finish()
        forks = [self.scheduler.fork(leader) for leader in leaders if leader.siblings]
        if copies := [copy for fork in forks for copy in fork]:
            self.runner.copy_pages(copies)
        self.scheduler.retire(sequences)

    def _finish_draw(self) -> None:
        """A sequence that turns out to have ended has had one pass too many."""
        draw, self._draw = self._draw, None
        if draw:
            draw.finish()
            self.scheduler.retire(draw.sequences)

    def _speculate(self, speculation: Speculation, spans: list[Span]) -> None:
        pool, pacer, started = (
            self.scheduler.pool,
            speculation.pacer(len(spans)),
            time.perf_counter(),
        )
        if pacer.speculates:
            spans = speculation.extend(spans, pool, self.options.max_step_tokens)
        counts = [span.end - span.start for span in spans]
        logits = self.runner.logits(spans, counts)
        unrefuted = list(zip(spans, accumulate(counts, initial=0), strict=False))
        place = drawn = 0
        while unrefuted:
            rows = [first + place for _, first in unrefuted]
            sample_next(self.model, [span.sequence for span, _ in unrefuted], logits[rows])
            unrefuted = [
                (span, first)
                for span, first in unrefuted
                if span.guess[place : place + 1] == span.sequence.token_ids[-1:]
                and not span.sequence.completion
            ]
            place, drawn = place + 1, drawn + len(rows)
        for span in spans:
            sequence, valid = span.sequence, pool.length(span.sequence) - 1
            speculation.note(len(span.guess), max(valid - sequence.computed, 0))
            pool.publish(sequence, valid)
            sequence.computed, sequence.drafted = valid, min(sequence.drafted, valid)
        self.scheduler.retire(span.sequence for span in spans)
        pacer.note(drawn / len(spans), (time.perf_counter() - started) / len(spans))
