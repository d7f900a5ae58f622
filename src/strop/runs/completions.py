"""Looks things up in a log of completions without reading it whole. It is sorted by step."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import BinaryIO

from strop.runs.folder import Record, json_line

BLOCK = 2**22
Group = list[Record]  # one prompt's completions, in one step


@dataclass(frozen=True)
class CompletionLog:
    file: BinaryIO

    def step_before(self, step: float) -> int | None:
        """The last one below this that has completions."""
        start = self._start_of(step)
        return self._step_at(start - 1) if start else None

    def step_from(self, step: int) -> int | None:
        """The first one at or above this that has completions."""
        return self._step_at(self._start_of(step))

    def of_step(self, step: int) -> Iterator[Group]:
        records = self._records(self._start_of(step))
        return grouped(takewhile(lambda record: record["step"] == step, records))

    def of_row(self, row: int) -> Iterator[Group]:
        needle = f'"row": {row}, "sample": 0,'.encode()
        return self._groups_with(needle, lambda record: record["row"] == row, ignores_case=False)

    def with_text(self, text: str) -> Iterator[Group]:
        """In a prompt or a completion. The case of ASCII letters is ignored."""
        needle = json_line({"": text}).encode()[len('{"": "') : -len('"}\n')].lower()

        def has_text(record: Record) -> bool:
            parts = record["prompt"], record["completion"], record.get("messages")
            return any(text.lower() in one.lower() for part in parts for one in texts_of(part))

        return self._groups_with(needle, has_text, ignores_case=True)

    def _groups_with(
        self, needle: bytes, is_wanted: Callable[[Record], bool], ignores_case: bool
    ) -> Iterator[Group]:
        step, groups, shown = None, [], set[int]()
        for record in filter(is_wanted, self._records_with(needle, ignores_case)):
            if record["step"] != step:
                step, groups, shown = record["step"], list(self.of_step(record["step"])), set()
            for number, group in enumerate(groups):
                if number not in shown and record in group:
                    shown.add(number)
                    yield group

    def _records_with(self, needle: bytes, ignores_case: bool) -> Iterator[Record]:
        offset = 0
        while True:
            self.file.seek(offset)
            if not (block := self.file.read(BLOCK) + self.file.readline()):
                return
            offset, end = offset + len(block), 0
            searched = block.lower() if ignores_case else block
            while (found := searched.find(needle, end)) >= 0:
                if not (end := block.find(b"\n", found) + 1):
                    return  # it is still being written
                yield json.loads(block[block.rfind(b"\n", 0, found) + 1 : end])

    def _start_of(self, step: float) -> int:
        """An offset from which the first whole line is the first of at least this step."""

        def is_reached(offset: int) -> bool:
            return (found := self._step_at(offset)) is None or found >= step

        return bisect_left(range(self.file.seek(0, 2)), True, key=is_reached)

    def _step_at(self, offset: int) -> int | None:
        return next((record["step"] for record in self._records(offset)), None)

    def _records(self, offset: int) -> Iterator[Record]:
        """Of the whole lines that start at or after the offset."""
        self.file.seek(max(offset - 1, 0))
        if offset:
            self.file.readline()
        yield from (json.loads(line) for line in self.file if line.endswith(b"\n"))


def grouped(records: Iterable[Record]) -> Iterator[Group]:
    group: Group = []
    for record in records:
        if group and not record["sample"]:
            yield group
            group = []
        group.append(record)
    if group:
        yield group


def texts_of(part: str | list[Record] | None) -> list[str]:
    """Of text, or of messages."""
    return [part] if isinstance(part, str) else [str(m.get("content") or "") for m in part or ()]
