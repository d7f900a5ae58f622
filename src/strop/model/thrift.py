"""When the device runs out of memory, passes are made again in a way that needs less."""

import gc
from collections.abc import Callable

import torch

from strop.console import say
from strop.errors import NO_MEMORY
from strop.model.decoder import Decoder
from strop.model.hardware import give_memory_back
from strop.model.head import FEWEST_CHUNK_ROWS, Head


class Thrift:
    """How a batch is split does not change its result, and nor does checkpointing."""

    def __init__(self, decoder: Decoder, head: Head, may_retry: bool) -> None:
        """Sharded ranks may not: the others would be waiting in the middle of the pass."""
        self._decoder, self._may_retry, self._checkpoints = decoder, may_retry, False
        self._head = head
        self._most_tokens: int | None = None
        self._budget = 0
        self.running = 0  # the tokens of the latest micro-batch

    def limit(self, budget: int) -> int:
        self._budget = min(budget, self._most_tokens or budget)
        return self._budget

    def checkpoint_activations(self) -> None:
        self._decoder.checkpoint_activations()
        self._checkpoints = True

    def retrying[Result](
        self, passes: Callable[[], Result], undo: Callable[[], None] = lambda: None
    ) -> Result:
        while True:
            try:
                return passes()
            except RuntimeError as error:
                if not (NO_MEMORY.search(str(error)) and self._may_retry and self._economize()):
                    raise
            undo()
            gc.collect()  # only now, since the traceback held the activations
            give_memory_back()

    def _economize(self) -> bool:
        if 1 < self.running <= self._budget:  # a larger one is a sample that can't be split
            self._most_tokens = self.running // 2
            remedy = f"micro-batches of {self._most_tokens:,} tokens"
        elif torch.is_grad_enabled() and not self._checkpoints:
            self.checkpoint_activations()
            remedy = "gradient_checkpointing"
        elif self._head.chunk_rows > FEWEST_CHUNK_ROWS:
            self._head.chunk_rows = max(self._head.chunk_rows // 4, FEWEST_CHUNK_ROWS)
            remedy = f"logits for {self._head.chunk_rows:,} tokens at a time"
        else:
            return False
        say(f"The device ran out of memory. The step starts again, with {remedy} from now on.")
        return True
