"""Looks up the ids of words that came before, which is several times faster than tokenizing.

A tokenizer's model sees one pre-token at a time, so text can be cut wherever the pre-tokenizer
always cuts it.
"""

import re
from array import array
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

MOST_WORDS, LONGEST_WORD = 200_000, 40
_GAP = re.compile(r" (?<=\S )")  # the first space after a word
_SIGN = r"[!-&(-/:-@\[-`{-~]"  # not the apostrophe, which joins words
_JOINT = re.compile(rf"(?<=[0-9A-Za-z])(?={_SIGN})|(?<={_SIGN})(?=[0-9])")
# One of each kind of character that pre-tokenizers tell apart.
_KINDS = " \n\ts'S1./_\u00e9\u0301\u4e2d\u3002\U0001f600"


def packed_ids(backend: Any, text: str) -> bytes:
    """As int32. Bytes are joined much faster than lists."""
    return array("i", backend.encode_batch_fast([text], add_special_tokens=False)[0].ids).tobytes()


def splits_at_words(backend: Any) -> bool:
    """Whether this tokenizer takes a word, with the space before it, apart from its neighbours."""
    added = backend.get_added_tokens_decoder().values()
    return (
        backend.pre_tokenizer is not None
        and str(backend.normalizer) in ("None", "NFC()", "Sequence(normalizers=[])")
        and not getattr(backend.model, "dropout", None)
        and not any(token.rstrip or _GAP.search(token.content) for token in added)
        and _always_cuts(backend, re.compile(r"(?<=\S)(?= )"))
    )


class WordTokenizer:
    """For tokenizers that pass `splits_at_words`."""

    def __init__(self, backend: Any) -> None:
        self._parts = _Memory(partial(packed_ids, backend))
        self._later_words = _Memory(lambda word: self._word(f" {word}"))
        self._first_words = _Memory(self._word)
        self._has_joints = _always_cuts(backend, _JOINT)
        added = [token.content for token in backend.get_added_tokens_decoder().values()]
        self._added = re.compile("|".join(map(re.escape, added)))

    def encode(self, text: str) -> bytes:
        first, *rest = _GAP.split(text)
        return self._first_words[first] + b"".join(map(self._later_words.__getitem__, rest))

    def _word(self, word: str) -> bytes:
        """A new word, such as `3*4=12` or `os.path`, is often made of known parts."""
        parts = _JOINT.split(word) if self._has_joints and not self._added.search(word) else [word]
        return b"".join(map(self._parts.__getitem__, parts))


class _Memory(dict[str, bytes]):
    def __init__(self, compute: Callable[[str], bytes]) -> None:
        self._compute = compute

    def __missing__(self, text: str) -> bytes:
        ids = self._compute(text)
        if len(self) >= MOST_WORDS:
            self.clear()
        if len(text) <= LONGEST_WORD:
            self[text] = ids
        return ids


def _always_cuts(backend: Any, cut: re.Pattern[str]) -> bool:
    text = "".join(f"{a}{b} {c}" for a, b, c in product(_KINDS, repeat=3))
    split = backend.pre_tokenizer.pre_tokenize_str
    apart = [token for part in cut.split(text) for token, _ in split(part)]
    return apart == [token for token, _ in split(text)]
