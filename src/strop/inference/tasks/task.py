"""What all tasks share: checked inputs, and results in the order of those."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from strop.data.conversation import Conversation
from strop.data.layouts import read_messages
from strop.data.templates.calls import split_reasoning
from strop.engine.host import Host
from strop.errors import StropError, located
from strop.limits import is_far_too_long

Item = str | list[int] | Conversation


@dataclass(frozen=True)
class Encoded:
    token_ids: list[int]
    type_ids: list[int] | None = None  # which text of a pair each token is from
    prompt_length: int = 0  # the first tokens, which pooling leaves out

    def __len__(self) -> int:
        return len(self.token_ids)


class Reader(Protocol):
    """A model with its tokenizer."""

    tokenizer: Any
    longest: int
    vocabulary_size: int
    host: Host | None  # an outside engine's process

    def encode(self, item: Item, truncate: bool) -> Encoded: ...

    def encode_pair(self, query: str, document: str, truncate: bool) -> Encoded: ...


class Task(ABC):
    reader: Reader
    _tokenizing = threading.Lock()  # truncation is a setting that a tokenizer's callers share

    def encode(self, item: Any, truncate: bool = False) -> Encoded:
        """Text, token ids, messages or a Conversation. For a reranker, a (query, document) pair."""
        reader = self.reader
        with self._tokenizing:
            tokenize = partial(reader.tokenizer.encode, verbose=False)
            if not truncate and is_far_too_long(_text_in(item), reader.longest, tokenize):
                raise _wrong_length(f"over {2 * reader.longest:,}", reader)
            encoded = self._encode(item, truncate)
        if not 0 < len(encoded) <= reader.longest:
            raise _wrong_length(f"{len(encoded):,}", reader)
        if min(encoded.token_ids) < 0 or max(encoded.token_ids) >= reader.vocabulary_size:
            raise StropError(f"the input has a token id outside 0 to {reader.vocabulary_size - 1}.")
        return encoded

    def encode_all(self, items: Iterable[Any], truncate: bool) -> list[Encoded]:
        encoded = []
        for number, item in enumerate([items] if isinstance(items, str) else items):
            with located(f"Input {number}"):
                encoded.append(self.encode(item, truncate))
        return encoded

    @torch.no_grad()
    def run(self, encoded: list[Encoded]) -> np.ndarray:
        """One result for each input. It makes its own batches."""
        results = self._run(encoded or [Encoded([0])])[: len(encoded)]  # none still has a shape
        if not results.isfinite().all():
            raise StropError("The model's output is not finite. Try dtype float32.")
        return results.cpu().numpy()

    @abstractmethod
    def _run(self, encoded: list[Encoded]) -> Tensor: ...

    def _encode(self, item: Any, truncate: bool) -> Encoded:
        return self.reader.encode(read_item(item), truncate)


def read_item(item: Any) -> Item:
    item = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(item, Conversation):
        return item
    if isinstance(item, str):
        return checked_text(item)
    if not isinstance(item, list | tuple):
        raise StropError("expected text, messages or token ids. Put a single input in a list.")
    if all(isinstance(token, Integral) for token in item):
        return [int(token) for token in item]
    messages = read_messages(list(item))
    return Conversation(messages, len(messages) - (messages[-1]["role"] == "assistant"))


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise StropError("the text has half of a surrogate pair, so it is not Unicode.") from None
    return text


def _text_in(item: Any) -> str:
    """Of a text, a pair or messages. A template may leave a message's reasoning out."""
    texts = [
        split_reasoning(str(part.get("content") or ""))[1] if isinstance(part, dict) else part
        for part in (item if isinstance(item, list | tuple) else [item])
    ]
    joined = "".join(text for text in texts if isinstance(text, str))
    return joined.encode(errors="replace").decode()  # half a character is refused later, by name


def _wrong_length(tokens: str, reader: Reader) -> StropError:
    return StropError(f"the input has {tokens} tokens; the model takes 1 to {reader.longest:,}.")
