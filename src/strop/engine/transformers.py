"""Transformers' own forward pass and cache, for models that the built-in engine can't run."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from strop.engine.beams import search_beams
from strop.engine.local import LocalEngine
from strop.engine.sampler import sample_next
from strop.engine.sequence import Sequence
from strop.errors import StropError
from strop.model import Model
from strop.model.decoder import own_attention, rope_depends_on_length
from strop.options import EngineOptions

CACHE_NAMES = "cache", "past_key_values", "cache_params"  # by family and by release
MOST_BATCHES = 16  # they take turns, so more at once would only take more memory


@dataclass
class _Batch:
    """Sequences of equal length only: padding would leak into recurrent state."""

    sequences: list[Sequence]
    cache: Cache | None = None  # of all tokens but the last. Without one, they are read again.

    def keep(self, rows: list[int]) -> None:
        if len(rows) < len(self.sequences):
            self.sequences = [self.sequences[row] for row in rows]
            # A family's own cache may leave its recurrent state out of a reordering.
            if rows and self.cache is not None and type(self.cache) is DynamicCache:
                self.cache.reorder_cache(torch.LongTensor(rows))
            else:
                self.cache = None


class TransformersEngine(LocalEngine):
    """Transformers keeps the model's state. Strop's sampler still picks every token."""

    def __init__(self, model: Model, options: EngineOptions) -> None:
        self._require_runnable(model)
        super().__init__(model, options)
        self.waiting: list[Sequence] = []
        self.running: list[_Batch] = []
        self.searches: list[list[Sequence]] = []
        self._adopt()

    def _require_runnable(self, model: Model) -> None:
        if model.prefix:
            raise StropError("Only the built-in engine runs a prefix. Use infer_backend auto.")

    def _adopt(self) -> None:
        model = self.model
        self._takes = inspect.signature(model.network.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in self._takes), "")
        self._rope_switch = _rope_switch(model.network.config.get_text_config())
        self._version = model.weights.version.number

    def update_weights(self) -> None:
        with self._lock:
            for batch in self.running:
                batch.cache = None
            self._version = self.model.weights.version.number

    def _release_cache(self) -> None:
        self.update_weights()

    def _start(self, groups: list[list[Sequence]]) -> None:
        for group in groups:
            if group[0].options.num_beams > 1:
                self.searches.append(group)
            else:
                self.waiting += group

    def _cancel(self, sequences: set[Sequence]) -> None:
        if sequences:
            self.waiting = [s for s in self.waiting if s not in sequences]
            self.searches = [group for group in self.searches if not sequences.issuperset(group)]
        for batch in self.running:
            rows = enumerate(batch.sequences)
            batch.keep([row for row, s in rows if not s.completion and s not in sequences])
        self.running = [batch for batch in self.running if batch.sequences]

    @torch.no_grad()
    def _step(self) -> None:
        """A token for each running sequence. One new batch may join, and one search is run."""
        if self._version != self.model.weights.version.number:
            self.update_weights()
        try:
            self._admit()
            with own_attention(self.model.network):
                for batch in self.running:
                    sample_next(self.model, batch.sequences, self._logits(batch))
            if self.searches:
                search_beams(self.model, self.searches[0])
                del self.searches[0]
        except BaseException:
            # A cache may be half written, and a batch's lengths unequal.
            running, self.running = [s for batch in self.running for s in batch.sequences], []
            self.waiting[:0] = [sequence for sequence in running if not sequence.completion]
            raise
        self._cancel(set())

    def _admit(self) -> None:
        running = [sequence for batch in self.running for sequence in batch.sequences]
        room = self.options.max_batch_size - len(running)
        if not self.waiting or len(self.running) >= MOST_BATCHES:
            return
        length = len(self.waiting[0].token_ids)
        equal = [s for s in self.waiting if len(s.token_ids) == length]
        # Waiting for a half-empty engine is better than a batch for each place that comes free.
        if len(equal) <= room or room >= len(running):
            self.running.append(_Batch(equal[:room]))
            admitted = set(equal[:room])
            self.waiting = [s for s in self.waiting if s not in admitted]

    def _logits(self, batch: _Batch) -> Tensor:
        length, device = len(batch.sequences[0].token_ids), self.model.device
        if length == self._rope_switch:
            batch.cache = None
        start = 0 if batch.cache is None else length - 1
        ids = torch.tensor([s.token_ids[start:] for s in batch.sequences], device=device)
        offered = {
            "position_ids": torch.arange(start, length, device=device).repeat(len(ids), 1),
            "logits_to_keep": 1,
            "use_cache": bool(self._cache_name),
            self._cache_name: batch.cache,
        }
        inputs = {name: value for name, value in offered.items() if name in self._takes}
        output = self.model.network(input_ids=ids, **inputs)
        cache = output.get(self._cache_name)
        batch.cache = cache if isinstance(cache, Cache) else None
        return output.logits[:, -1].float().contiguous()


def _rope_switch(config: Any) -> int | None:
    """The length from which LongRoPE turns all tokens by other angles."""
    if not rope_depends_on_length(config):
        return None
    return config.rope_parameters["original_max_position_embeddings"] + 1
