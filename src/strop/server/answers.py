"""Splits what a model writes into reasoning, text and tool calls, as it comes.

How the text is cut into pieces changes nothing, so a stream and a whole reply agree.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from strop.data.conversation import Tool
from strop.data.templates.calls import Call, CallTags, ThoughtTags, read_calls
from strop.errors import StropError


class Calling(NamedTuple):
    """How an answer may call tools."""

    tags: CallTags
    tools: list[Tool]
    parallel: bool


class AnswerReader:
    """Each state takes what it can from `_rest`, and says whether the next one should go on."""

    def __init__(self, thought: ThoughtTags, thinking: bool, calling: Calling | None) -> None:
        """`thinking` says that the prompt has opened the reasoning."""
        self._thought, self._calling = thought, calling
        self._state: Callable[[bool], bool] = self._in_thought if thinking else self._at_start
        self._rest = ""
        self._trims = thinking  # white space after a tag is layout
        self._found: dict[str, Any] = {}
        self._has_text = False
        self.calls = 0

    def read(self, text: str, final: bool) -> dict[str, Any]:
        """What is new, under `reasoning_content`, `content` and `tool_calls`."""
        self._rest += text
        self._found = {}
        while self._state(final):
            pass
        if final and not self._has_text and not self.calls:
            self._found["content"] = ""
        return self._found

    def _at_start(self, final: bool) -> bool:
        start, opening = self._rest.lstrip(), self._thought.opening
        if start.startswith(opening):
            self._rest, self._state, self._trims = start[len(opening) :], self._in_thought, True
        elif opening.startswith(start) and not final:
            return False
        else:
            self._state = self._before_text
        return True

    def _in_thought(self, final: bool) -> bool:
        thought, closed = self._take(self._thought.closing, final)
        self._give("reasoning_content", thought)
        if closed:
            self._rest = self._rest.lstrip()[len(self._thought.closing) :]
            self._state, self._trims = self._before_text, True
        return closed

    def _before_text(self, final: bool) -> bool:
        if not self._calling:
            self._state = self._in_plain_text
        elif self._calling.tags.opening:
            self._state = self._in_text
        elif self._rest.strip() or final:
            is_object = self._rest.lstrip().startswith("{")
            self._state = self._in_bare_call if is_object else self._in_plain_text
        else:
            return False
        return True

    def _in_plain_text(self, final: bool) -> bool:
        self._give("content", self._rest)
        self._rest = ""
        return False

    def _in_text(self, final: bool) -> bool:
        assert self._calling
        text, opened = self._take(self._calling.tags.opening, final)
        self._give("content", text)
        if opened:
            self._state = self._in_call
        elif final and not self.calls:
            self._give("content", self._rest)
        return opened

    def _in_call(self, final: bool) -> bool:
        """A call is given whole, since one that turns out to be malformed is text."""
        assert self._calling
        opening, closing, _ = self._calling.tags
        start = self._rest.index(opening) + len(opening)
        inner, found, _ = self._rest[start:].partition(closing or opening)
        if not found and not final:
            return False
        end = start + len(inner) + len(found if closing else "")
        if not self._give_calls(inner):
            self._give("content", self._rest[:end])
        self._rest, self._state = self._rest[end:], self._in_text
        return True

    def _in_bare_call(self, final: bool) -> bool:
        if final and not self._give_calls(self._rest):
            self._give("content", self._rest)
        return False

    def _take(self, tag: str, final: bool) -> tuple[str, bool]:
        """The text before the tag, less white space at its end and what may become the tag."""
        end = self._rest.find(tag)
        found = end >= 0
        if not found:
            end = len(self._rest) if final else _partial_start(self._rest, tag)
        text = self._rest[:end].rstrip()
        self._rest = self._rest[len(text) :]
        return text, found

    def _give(self, field: str, text: str) -> None:
        if text := text.lstrip() if self._trims else text:
            self._found[field] = self._found.get(field, "") + text
            self._trims = False
            self._has_text |= field == "content"

    def _give_calls(self, inner: str) -> bool:
        assert self._calling
        tags, tools, parallel = self._calling
        try:
            calls: list[Call] = read_calls(inner, tools)
        except StropError:
            return False
        names = {tool["function"]["name"] for tool in tools}
        if not tags.opening and any(call["function"]["name"] not in names for call in calls):
            return False  # with no tag to say otherwise, this is an answer in JSON
        for call in calls if parallel else calls[: 1 - self.calls]:
            self._found.setdefault("tool_calls", []).append({"index": self.calls, **call})
            self.calls += 1
        self._trims = not self._has_text
        return True


def _partial_start(text: str, tag: str) -> int:
    start = text.find(tag[0], max(len(text) - len(tag) + 1, 0))
    while start >= 0 and not tag.startswith(text[start:]):
        start = text.find(tag[0], start + 1)
    return start if start >= 0 else len(text)
