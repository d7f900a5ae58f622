"""Log-probs, in the two forms that OpenAI's API gives them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from strop.data.renderer import Renderer
from strop.engine.sequence import Sequence
from strop.engine.text import vocabulary_of

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class Spelling(dict[int, bytes]):
    """Each token's bytes, which may be part of a character."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._anchor = renderer, vocabulary_of(renderer).anchor

    def __missing__(self, token: int) -> bytes:
        decode = self._renderer.decode
        text = decode([*self._anchor, token], special=True)[len(decode(self._anchor)) :]
        self[token] = text.encode()
        if "\ufffd" in text:
            piece = self._renderer.tokenizer.convert_ids_to_tokens(token)
            if byte := _FALLBACK.fullmatch(piece):
                self[token] = bytes.fromhex(byte[1])
            elif set(piece) <= _BYTE_OF.keys():
                self[token] = bytes(map(_BYTE_OF.__getitem__, piece))
        return self[token]

    def text(self, token: int) -> str:
        """Parts of characters are spelt out, as OpenAI does, so that they stay apart as keys."""
        try:
            return self[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self[token])


class Draw(NamedTuple):
    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


def draws(sequence: Sequence, start: int, end: int) -> Iterator[Draw]:
    for place in range(start, end):
        likeliest = sequence.top_logprobs[place] if sequence.top_logprobs else []
        token = sequence.token_ids[sequence.prompt_length + place]
        yield Draw(token, sequence.logprobs[place], likeliest)


def chat_logprobs(drawn: list[Draw], spelling: Spelling) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"token": spelling.text(token), "logprob": logprob, "bytes": list(spelling[token])}

    entries = [
        entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in likeliest]}
        for token, logprob, likeliest in drawn
    ]
    return {"content": entries}


def completion_logprobs(drawn: list[Draw], spelling: Spelling, offset: int) -> dict[str, Any]:
    """`offset` is how many characters the tokens before have."""
    offsets = []
    for draw in drawn:
        offsets.append(offset)
        offset += characters(draw, spelling)
    return {
        "tokens": [spelling.text(draw.token) for draw in drawn],
        "token_logprobs": [draw.logprob for draw in drawn],
        "top_logprobs": [
            {spelling.text(token): logprob for token, logprob in (*draw.likeliest, draw[:2])}
            for draw in drawn
        ],
        "text_offset": offsets,
    }


def characters(draw: Draw, spelling: Spelling) -> int:
    """How many start in this token."""
    return sum(byte & 0xC0 != 0x80 for byte in spelling[draw.token])
