"""A row's known columns, read as text or messages. It remembers which of them were used."""

import re
from collections.abc import Iterable
from typing import Any

from strop.data.conversation import Message
from strop.data.layouts.columns import ANSWERS, PROMPTS, STARTS, TURNS, Spelling
from strop.data.layouts.messages import read_messages
from strop.data.layouts.values import as_json, as_text, as_truth, is_blank, without_nulls
from strop.errors import StropError, located
from strop.options.base import TableRow

_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")


class TextRow(dict[str, Any]):
    """A row of a CSV file, where messages can only be written as JSON text."""


class Fields:
    def __init__(self, cells: dict[str, Any], spelling: Spelling) -> None:
        self.cells, self.tags = cells, spelling.tags
        self._renamed = spelling.renames.values()
        self.names = spelling.known_names(cells)
        self.used: set[str] = set()
        self._unused_in_messages: list[str] = []
        # Tables give every row the other rows' columns, as blanks.
        self._values = {k: cells[v] for k, v in self.names.items() if not is_blank(cells[v])}
        if isinstance(cells, TableRow):
            self._values = without_nulls(self._values)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def first(self, names: Iterable[str]) -> str | None:
        return next(filter(self._values.__contains__, names), None)

    def is_renamed(self, name: str) -> bool:
        return name in self._renamed

    def peek(self, name: str) -> Any:
        return self._values.get(name)

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self._values[name]

    def unused(self) -> list[str]:
        used = {self.names.get(name) for name in self.used}
        others = [str(k) for k, v in self.cells.items() if k not in used and not is_blank(v)]
        return others + self._unused_in_messages

    def text(self, name: str) -> str:
        text = as_text(self.take(name), f"'{self.names[name]}'")
        if not text.strip():
            raise StropError(f"'{self.names[name]}' is empty.")
        return text

    def messages(self, name: str) -> list[Message]:
        written = as_json(self.take(name), f"'{self.names[name]}'")
        return read_messages(written, self.tags, self._unused_in_messages)

    def turns(self, name: str, role: str) -> list[Message]:
        """Text is one message in this role."""
        value = self.take(name)
        if isinstance(self.cells, TextRow) and isinstance(value, str) and _MESSAGES.match(value):
            self._values[name] = value = as_json(value, f"'{self.names[name]}' holds messages, but")
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
            self._values[name] = value = value[0]
        if isinstance(value, dict) and value.keys() & {"role", self.tags.role}:
            self._values[name] = value = [value]
        if isinstance(value, list) or name.endswith("messages"):
            with located(f"in '{self.names[name]}'"):
                return self.messages(name)
        return [{"role": role, "content": self.text(name)}]

    def prompt_name(self, last_resorts: tuple[str, ...]) -> str:
        if name := self._only(PROMPTS) or self.first(last_resorts):
            return name
        raise self.lack_of(
            (*TURNS, *PROMPTS, *sorted(STARTS)),
            "expected a column such as 'messages', 'prompt', 'instruction' or 'text'",
        )

    def answer(self) -> list[Message]:
        """Empty if the row has none. Of `answer` and `solution`, one is the other's short form."""
        last_resorts = sorted(ANSWERS[-2:], key=lambda name: -len(str(self.peek(name) or "")))
        if name := self._only(ANSWERS[:-2]) or self.first(last_resorts):
            return self.turns(name, "assistant")
        if not self.first(TURNS):
            raise self.lack_of(ANSWERS, "nothing to train on: expected an answer, such as 'output'")
        return []

    def ranked_answers(self) -> list[Message]:
        """Two answers in one cell: the better one first, or ranked by PaddleNLP's `sort`."""
        name = self.first(("response", "output"))
        texts = self.peek(name) if name else None
        if not name or not isinstance(texts, list) or len(texts) != 2 or isinstance(texts[0], dict):
            return []
        texts, ranks = self.take(name), self.take("sort") if "sort" in self else [1, 0]
        is_ranking = isinstance(ranks, list) and [type(rank) for rank in ranks] == [int, int]
        if not is_ranking or ranks[0] == ranks[1]:
            raise StropError(f"'sort' should be two different whole numbers, not {ranks!r:.60}.")
        ordered = texts if ranks[0] > ranks[1] else texts[::-1]
        return [{"role": "assistant", "content": as_text(text, f"'{name}'")} for text in ordered]

    def history(self) -> list[Message]:
        pairs = as_json(self.take("history"), "'history'") if "history" in self else []
        if isinstance(pairs, list) and pairs and isinstance(pairs[0], dict):
            return self.messages("history")
        if not isinstance(pairs, list) or any(
            not isinstance(pair, list | tuple) or len(pair) != 2 for pair in pairs
        ):
            raise StropError("'history' should be a list of [prompt, answer] pairs.")
        return _alternating([text for pair in pairs for text in pair], "'history'")

    def parallel_turns(self) -> list[Message]:
        """PaddleNLP's lists: each `src` is answered by a `tgt`, and a `label` of 0 mutes that."""
        asked, answered = self.peek("src"), self.peek("tgt") or []
        if not isinstance(asked, list):
            return []
        answered = answered if isinstance(answered, list) else [answered]
        if len(asked) - len(answered) not in (0, 1):
            raise StropError(f"'src' has {len(asked)} turns, but 'tgt' has {len(answered)}.")
        self.used |= {"src", "tgt"}
        self._values.pop("tgt", None)
        texts = [text for pair in zip(asked, answered, strict=False) for text in pair]
        messages = _alternating(texts + asked[len(answered) :], "a turn of 'src' or 'tgt'")
        if isinstance(self.peek("label"), list):
            for answer, label in zip(messages[1::2], self.take("label"), strict=False):
                if not as_truth(label, "'label'"):
                    answer["loss"] = False
        return messages

    def lack_of(self, names: Iterable[str], expected: str) -> StropError:
        if blank := [self.names[name] for name in names if name in self.names]:
            return StropError(f"'{blank[0]}' is empty.")
        found = ", ".join(map(repr, self.cells)) or "no columns"
        return StropError(f"{expected}, but found {found:.200}. `columns` can rename them.")

    def _only(self, names: tuple[str, ...]) -> str | None:
        """The first of these columns. The others may only repeat it, or part of it."""
        first, *others = [name for name in names if name in self._values] or [""]
        for other in others:
            kept = self._values[first]
            if isinstance(kept, str) and str(self._values[other]).strip() not in kept:
                one, two = self.names[first], self.names[other]
                raise StropError(
                    f"both '{one}' and '{two}' could be the {names[0]}. "
                    f'Choose with `columns`, as in {{"{two}": "{names[0]}"}}.'
                )
        return first or None


def _alternating(texts: list[Any], what: str) -> list[Message]:
    roles = "user", "assistant"
    return [{"role": roles[i % 2], "content": as_text(text, what)} for i, text in enumerate(texts)]
