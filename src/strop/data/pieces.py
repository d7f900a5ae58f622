"""Tokenizes many texts that have parts in common, each part once."""

import re
from array import array
from collections.abc import Callable, Iterable
from functools import partial
from operator import add
from typing import Any

from strop.data.draft import TokenIds
from strop.data.words import WordTokenizer, packed_ids, splits_at_words

CHARACTERS_BEFORE_WORDS = 200_000  # less text is done before the tokenizer is examined


class PieceTokenizer:
    """A tokenizer never merges across an added token, so a text can be cut just before one.

    A conversation's turns then cost their own length, not that of all that went before.
    """

    def __init__(self, tokenizer: Any, markers: Iterable[int], sample: str) -> None:
        """Cuts go before those `markers` that are safe, if that gets `sample` right."""
        self.tokenizer = tokenizer
        expected = self._plain([sample])  # this also clears any truncation that the backend has
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._encode_piece: Callable[[str], bytes] = partial(packed_ids, self._backend)
        self._before_words = CHARACTERS_BEFORE_WORDS
        added = tokenizer.added_tokens_decoder
        texts = [token.content for token in added.values()]
        safe = [added[marker].content for marker in markers if _is_safe(added[marker], texts)]
        self._cut = re.compile(f"({'|'.join(map(re.escape, safe))})") if safe else None
        if not hasattr(self._backend, "encode_batch_fast") or self.encode([sample]) != expected:
            self._backend = self._cut = None

    def encode(self, texts: list[str]) -> list[TokenIds]:
        """Each text's ids, with no BOS or EOS token added."""
        if self._backend is None:
            return self._plain(texts)
        if self._before_words > 0:
            self._before_words -= sum(map(len, texts))
            if self._before_words <= 0 and splits_at_words(self._backend):
                self._encode_piece = WordTokenizer(self._backend).encode
        known: dict[str, bytes] = {}
        encoded = []
        for text in texts:
            first, *rest = self._cut.split(text) if self._cut else [text]
            pieces = first, *map(add, rest[::2], rest[1::2])
            for piece in pieces:
                if piece not in known:
                    known[piece] = self._encode_piece(piece)
            encoded.append(array("i", b"".join(map(known.__getitem__, pieces))))
        return encoded

    def _plain(self, texts: list[str]) -> list[TokenIds]:
        encode = partial(self.tokenizer.encode, add_special_tokens=False, verbose=False)
        return [array("i", encode(text)) for text in texts]


def _is_safe(marker: Any, added: list[str]) -> bool:
    """Whether the marker is found wherever its text is, whatever comes before."""
    if marker.lstrip or marker.single_word or marker.normalized:
        return False
    starts = tuple(marker.content[:length] for length in range(1, len(marker.content)))
    return not any(marker.content in text[1:] or text.endswith(starts) for text in added)
