"""Tokenizes many texts that have parts in common, each part once."""

import re
from collections.abc import Iterable
from typing import Any


class PieceTokenizer:
    """A tokenizer never merges across an added token, so a text can be cut just before one.

    A conversation's turns then cost their own length, not that of all that went before.
    """

    def __init__(self, tokenizer: Any, markers: Iterable[int], sample: str) -> None:
        """Cuts go before those `markers` that are safe, if that gets `sample` right."""
        self.tokenizer = tokenizer
        expected = self._plain([sample])  # this also clears any truncation that the backend has
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        added = tokenizer.added_tokens_decoder
        texts = [token.content for token in added.values()]
        safe = [added[marker].content for marker in markers if _is_safe(added[marker], texts)]
        self._cut = re.compile(f"(?={'|'.join(map(re.escape, safe))})") if safe else None
        if not hasattr(self._backend, "encode_batch_fast") or self.encode([sample]) != expected:
            self._backend = self._cut = None

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text's ids, with no BOS or EOS token added."""
        if self._backend is None:
            return self._plain(texts)
        cut = [self._cut.split(text) if self._cut else [text] for text in texts]
        pieces = list(dict.fromkeys(piece for parts in cut for piece in parts))
        encodings = self._backend.encode_batch_fast(pieces, add_special_tokens=False)
        ids = {piece: encoding.ids for piece, encoding in zip(pieces, encodings, strict=True)}
        joined: list[list[int]] = [[] for _ in texts]
        for whole, parts in zip(joined, cut, strict=True):
            for piece in parts:
                whole += ids[piece]
        return joined

    def _plain(self, texts: list[str]) -> list[list[int]]:
        return [self.tokenizer.encode(t, add_special_tokens=False, verbose=False) for t in texts]


def _is_safe(marker: Any, added: list[str]) -> bool:
    """Whether the marker is found wherever its text is, whatever comes before."""
    if marker.lstrip or marker.single_word or marker.normalized:
        return False
    starts = tuple(marker.content[:length] for length in range(1, len(marker.content)))
    return not any(marker.content in text[1:] or text.endswith(starts) for text in added)
