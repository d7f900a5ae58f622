"""Looks up the ids of words that came before, which is several times faster than tokenizing."""

import re
from array import array
from itertools import product
from typing import Any

MOST_WORDS, LONGEST_WORD = 200_000, 40
_GAP = re.compile(r" (?<=\S )")  # the first space after a word
# One of each kind of character that pre-tokenizers tell apart.
_KINDS = " \n\ts'S1./\u00e9\u0301\u4e2d\u3002\U0001f600"


def splits_at_words(backend: Any) -> bool:
    """Whether this tokenizer takes a word, with the space before it, apart from its neighbours."""
    if (
        backend.pre_tokenizer is None
        or str(backend.normalizer) not in ("None", "NFC()", "Sequence(normalizers=[])")
        or getattr(backend.model, "dropout", None)
        or any(
            t.rstrip or _GAP.search(t.content) for t in backend.get_added_tokens_decoder().values()
        )
    ):
        return False
    text = "".join(f"{a}{b} {c}" for a, b, c in product(_KINDS, repeat=3))
    first, *rest = _GAP.split(text)
    split = backend.pre_tokenizer.pre_tokenize_str
    apart = [part for word in (first, *(f" {word}" for word in rest)) for part, _ in split(word)]
    return apart == [part for part, _ in split(text)]


class WordTokenizer:
    """For tokenizers that pass `splits_at_words`. Their model sees one pre-token at a time."""

    def __init__(self, backend: Any) -> None:
        self._first, self._later = _Words(backend, ""), _Words(backend, " ")

    def encode(self, text: str) -> bytes:
        first, *rest = _GAP.split(text)
        return self._first[first] + b"".join(map(self._later.__getitem__, rest))


def packed_ids(backend: Any, text: str) -> bytes:
    """As int32. Bytes are joined much faster than lists."""
    return array("i", backend.encode_batch_fast([text], add_special_tokens=False)[0].ids).tobytes()


class _Words(dict[str, bytes]):
    def __init__(self, backend: Any, space: str) -> None:
        self._backend, self._space = backend, space

    def __missing__(self, word: str) -> bytes:
        ids = packed_ids(self._backend, self._space + word)
        if len(self) >= MOST_WORDS:
            self.clear()
        if len(word) <= LONGEST_WORD:
            self[word] = ids
        return ids
