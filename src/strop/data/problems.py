"""Rows that are not trained on as they were written. None goes unreported."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from strop.data.shelf import Shelf, wrap

SHOWN_PLACES = 5
MALFORMED = "malformed"


class Problem(NamedTuple):
    row: int
    place: str
    action: str  # skipped, dropped, truncated or split
    kind: str  # what such rows have in common
    cause: str


class Problems:
    def __init__(self) -> None:
        self._shelf = Shelf[Problem]()
        self.counts = Counter[tuple[str, str]]()
        self._places: dict[tuple[str, str], list[str]] = defaultdict(list)

    def extend(self, problems: list[Problem]) -> None:
        self._shelf.extend([wrap(problem) for problem in problems])
        for problem in problems:
            self.counts[key := (problem.action, problem.kind)] += 1
            if self.counts[key] <= SHOWN_PLACES:
                self._places[key].append(problem.place)

    def __iter__(self) -> Iterator[Problem]:
        return iter(self._shelf)

    def summary(self, rows: int) -> list[str]:
        return [
            f"{action.capitalize()} {count:,} of {rows:,} rows ({kind}): "
            + "; ".join(self._places[action, kind] + ["..."] * (count > SHOWN_PLACES))
            for (action, kind), count in self.counts.items()
        ]
