"""One completion as OpenAI's `choice`: in pieces for a stream, or as a single piece."""

import json
import secrets
from abc import ABC, abstractmethod
from typing import Any

from strop.data.templates.calls import Call
from strop.server.answers import AnswerReader
from strop.server.lanes import Update
from strop.server.logprobs import (
    Draw,
    Spelling,
    characters,
    chat_logprobs,
    completion_logprobs,
    draws,
)


class Choice(ABC):
    def __init__(self, index: int, spelling: Spelling | None) -> None:
        """Without a `spelling`, it has no log-probs."""
        self._index, self._spelling = index, spelling
        self._unread: list[str] = []
        self._given = self.tokens = 0

    def add(self, update: Update) -> None:
        self._unread.append(update.text)
        self._last, self.tokens = update, update.tokens

    def piece(self, streams: bool) -> dict[str, Any] | None:
        """All that has come since the last piece, if there is anything to say yet."""
        text, reason = "".join(self._unread), self._last.finish_reason
        self._unread.clear()
        drawn = (
            list(draws(self._last.sequence, self._given, self.tokens))
            if self._spelling is not None
            else []
        )
        self._given = self.tokens
        piece = {"index": self._index, "logprobs": None, "finish_reason": reason}
        says_something = self._fill(piece, text, drawn, streams)
        return piece if says_something or drawn or reason else None

    @abstractmethod
    def _fill(self, piece: dict[str, Any], text: str, drawn: list[Draw], streams: bool) -> bool: ...


class ChatChoice(Choice):
    def __init__(self, index: int, spelling: Spelling | None, reader: AnswerReader) -> None:
        super().__init__(index, spelling)
        self._reader, self._is_first = reader, True

    def _fill(self, piece: dict[str, Any], text: str, drawn: list[Draw], streams: bool) -> bool:
        found = self._reader.read(text, final=bool(piece["finish_reason"]))
        if "tool_calls" in found:
            found["tool_calls"] = [_call(call, streams) for call in found["tool_calls"]]
        if self._is_first:
            found, self._is_first = {"role": "assistant"} | found, False
        if piece["finish_reason"] == "stop" and self._reader.calls:
            piece["finish_reason"] = "tool_calls"
        if self._spelling is not None:
            piece["logprobs"] = chat_logprobs(drawn, self._spelling)
        if streams:
            piece["delta"] = found
        else:
            piece["message"] = found | {"content": found.get("content")}
        return bool(found)


class TextChoice(Choice):
    def __init__(self, index: int, spelling: Spelling | None, echo: str) -> None:
        super().__init__(index, spelling)
        self._unread.append(echo)
        self._offset = 0

    def _fill(self, piece: dict[str, Any], text: str, drawn: list[Draw], streams: bool) -> bool:
        piece["text"] = text
        if (spelling := self._spelling) is not None:
            piece["logprobs"] = completion_logprobs(drawn, spelling, self._offset)
            self._offset += sum(characters(draw, spelling) for draw in drawn)
        return bool(text)


def _call(call: Call, streams: bool) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    written = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
    return written | {"index": call["index"]} if streams else written
