"""Reads with Strop's own Model: no padding, and a prefix that inputs share is computed once."""

from collections.abc import Callable

import torch
from torch import Tensor

from strop.data.conversation import Conversation
from strop.data.encoder import Encoder
from strop.data.length import keep_end
from strop.data.renderer import Renderer
from strop.data.sample import scored_sample
from strop.engine.host import Host
from strop.inference.tasks.task import Encoded, Item, read_item
from strop.model import Scoring, load_model
from strop.model.hardware import choose_device
from strop.options import DataOptions
from strop.options.tasks import TaskOptions
from strop.runs.source import Source


class CausalReader:
    host: Host | None = None

    def __init__(self, source: Source, options: TaskOptions, scores: bool = False) -> None:
        self.renderer = Renderer(source, options)
        if options.dtype == "auto" and choose_device(options.device).type == "cpu":
            # In bfloat16, a score's second digit would depend on the inputs beside it.
            options = options.model_copy(update={"dtype": "float32"})
        self.tokenizer, self.longest = self.renderer.tokenizer, self.renderer.context_length
        self._encoder = Encoder(self.renderer, DataOptions(model="-", dataset=[{}], stage="rm"))
        self._budget = options.max_step_tokens
        self._load(source, options, scores)

    @property
    def has_states(self) -> bool:
        return not getattr(self.model.decoder, "with_head", False)

    def encode(self, item: Item, truncate: bool) -> Encoded:
        """As in training. Truncated, a text keeps its start, and a conversation its end."""
        item = Conversation([], text=item) if isinstance(item, str) else item
        ids = item if isinstance(item, list) else self._encoder.whole_ids(item).tolist()
        if truncate:
            is_chat = isinstance(item, Conversation) and item.text is None
            bos = self.tokenizer.bos_token_id
            ids = keep_end(ids, self.longest, bos) if is_chat else ids[: self.longest]
        return Encoded(ids)

    def encode_pair(self, query: str, document: str, truncate: bool) -> Encoded:
        turns = [{"role": "user", "content": query}, {"role": "assistant", "content": document}]
        return self.encode(read_item(turns), truncate)

    def logits(self, encoded: list[Encoded]) -> Tensor:
        return self.last_states(encoded, lambda hidden: self.model.network.score(hidden.float()))

    def token_logits(self, encoded: list[Encoded], tokens: list[int]) -> Tensor:
        """Those of `tokens`, after each input. A row may be shifted as a whole."""
        return self.last_states(encoded, lambda last: self.model.head.logits(last)[:, tokens])

    def last_states(self, encoded: list[Encoded], head: Callable[[Tensor], Tensor]) -> Tensor:
        """What `head` makes of the hidden state of each input's last token."""
        samples = [scored_sample(row, item.token_ids) for row, item in enumerate(encoded)]
        found: dict[int, Tensor] = {}
        for some, readout in self.model.micro_batches(samples, self._budget):
            results = head(readout.hidden)[readout.which]
            found.update(zip((sample.row for sample in some), results, strict=True))
        return torch.stack([found[row] for row in range(len(samples))])

    def _load(self, source: Source, options: TaskOptions, scores: bool) -> None:
        scoring = Scoring("score", self.renderer.labels, is_trained=False) if scores else None
        self.model = load_model(source, self.renderer, options, scoring=scoring)
        self.vocabulary_size = self.model.vocabulary
