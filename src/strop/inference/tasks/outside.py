"""Readers whose model runs in vLLM or SGLang. Inputs and what follows pooling stay Strop's.

The engine gets a copy of what Strop's own loaders made, so it sees no file that they ignore.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from strop.engine.host import Host
from strop.engine.outside import Placement
from strop.engine.sglang import start_sglang
from strop.engine.staging import config_of, write_merged, write_network
from strop.engine.vllm import VllmEngine, place_vllm, start_vllm
from strop.errors import StropError
from strop.inference.tasks.causal import CausalReader
from strop.inference.tasks.files import ModelFiles
from strop.inference.tasks.plain import PlainReader
from strop.inference.tasks.pooling import Pooling
from strop.inference.tasks.task import Encoded, Item
from strop.model.scores import saved_head
from strop.options.tasks import TaskOptions
from strop.runs.source import Source, loading

POOLING_TYPES = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST"}


class PooledCausalReader(CausalReader):
    host: Host
    has_states = True

    def logits(self, encoded: list[Encoded]) -> Tensor:
        weight, bias = self._head["weight"], self._head.get("bias", 0)
        return self.last_states(encoded, lambda last: last @ weight.float().T + bias)

    def last_states(self, encoded: list[Encoded], head: Callable[[Tensor], Tensor]) -> Tensor:
        return head(_pool(self.host, encoded, "embed"))

    def _load(self, source: Source, options: TaskOptions, scores: bool) -> None:
        with loading(source.name):
            self._head = saved_head(source) if scores else {}
        if scores and not self._head:
            raise StropError(f"{source.name} has no score head, so it is not a reward model.")
        placement = _place(options)
        with placement.starting():
            self.host, folder = placement.host, placement.host.folder / "model"
            model = write_merged(source, placement.dtype, folder, scores)
            written = config_of(Source(model, None, source.trust_remote_code))
            self.vocabulary_size = written.get_text_config().vocab_size
            longest = _start(placement, options, model, self.tokenizer, "LAST")
        self.longest = min(self.longest, longest)


class AskingReader(CausalReader):
    """For a generative reranker."""

    def token_logits(self, encoded: list[Encoded], tokens: list[int]) -> Tensor:
        return torch.tensor(self._engine.token_logprobs([one.token_ids for one in encoded], tokens))

    def _load(self, source: Source, options: TaskOptions, scores: bool) -> None:
        self._engine = engine = VllmEngine(source, self.renderer, options, place_vllm(options))
        self.host, self.vocabulary_size = engine.host, engine.vocabulary
        self.longest = engine.longest - 1  # it writes a token


class PooledPlainReader(PlainReader):
    host: Host

    def __init__(self, files: ModelFiles, options: TaskOptions, pooling: Pooling | None) -> None:
        """Without `pooling`, it has a score head."""
        if options.infer_backend == "sglang":
            raise StropError("SGLang embeds only by a causal model's last token. Use vllm.")
        self._type = pooling and POOLING_TYPES.get(" and ".join(pooling.modes))
        if pooling and not (self._type and pooling.includes_prompt):
            odd = " and ".join(pooling.modes) if pooling.includes_prompt else "include_prompt false"
            raise StropError(f"vLLM can't pool by {odd}. Leave infer_backend out.")
        super().__init__(files, options, scores=not pooling)

    def encode(self, item: Item, truncate: bool) -> Encoded:
        encoded = super().encode(item, truncate)
        if self._type and _second_text(encoded):  # its embedders take no token types
            raise StropError("vLLM can't embed a pair of texts with this model.")
        return encoded

    def logits(self, encoded: list[Encoded]) -> Tensor:
        return _pool(self.host, encoded, "classify")

    def pooled(self, encoded: list[Encoded], pooling: Pooling) -> Tensor:
        return _pool(self.host, encoded, "embed")

    def _prepare(self, name: str, dtype: torch.dtype) -> None:
        options = self._options.model_copy(update={"dtype": str(dtype).removeprefix("torch.")})
        placement = _place(options)
        with placement.starting():
            self.host = placement.host
            model = write_network(self.network, self.host.folder / "model")
            del self.network
            longest = _start(placement, options, model, self.tokenizer, self._type or None)
        self.longest, self.positions = min(self.longest, longest), min(self.positions, longest)


def plain_reader(files: ModelFiles, options: TaskOptions, pooling: Pooling | None) -> PlainReader:
    """Without `pooling`, one with a score head."""
    if options.is_outside:
        return PooledPlainReader(files, options, pooling)
    return PlainReader(files, options, scores=not pooling)


def _place(options: TaskOptions) -> Placement:
    return place_vllm(options) if options.infer_backend == "vllm" else Placement(options)


def _start(
    placement: Placement, options: TaskOptions, model: str, tokenizer: Any, pooling: str | None
) -> int:
    tokenizer.save_pretrained(placement.host.folder / "tokenizer")
    if options.infer_backend == "sglang":
        return start_sglang(placement, options, model, is_embedding=True)
    pooler = {"task": "embed", "seq_pooling_type": pooling} if pooling else {"task": "classify"}
    return start_vllm(placement, options, model, runner="pooling", pooler_config=pooler)


def _second_text(item: Encoded) -> int | None:
    return item.type_ids.index(1) if item.type_ids and 1 in item.type_ids else None


def _pool(host: Host, encoded: list[Encoded], task: str) -> Tensor:
    calls = [
        {"ids": one.token_ids, "task": task, "second_text": _second_text(one)} for one in encoded
    ]
    return torch.tensor(host.call_each("pool", calls))
