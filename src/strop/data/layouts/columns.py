"""The columns that Strop knows, and how a dataset's own names map onto them."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from strop.data.layouts.messages import MEDIA, Tags
from strop.errors import StropError, suggestion

# Each group's names mean the same. Where a row has several, the first one counts.
TURNS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "query", "question", "problem", "src")
ANSWERS = ("completion", "output", "response", "tgt", "answer", "solution")
REJECTED = ("rejected", "rejected_response", "rejected_messages")
VERDICTS = ("kto_tag", "label")
SYSTEMS = ("system", "system_prompt")
GROUPS = TURNS, PROMPTS, ANSWERS[:-1], REJECTED, VERDICTS, SYSTEMS
STARTS = frozenset((*TURNS, *PROMPTS, "input", "chosen", "text"))  # a row needs one of these
KNOWN = STARTS.union(
    *GROUPS,
    MEDIA,
    ("solution", "margin", "history", "tools", "chat_template_kwargs", "enable_thinking"),
    ("context", "sort"),  # PaddleNLP's
)
IGNORED = (None, "_")


@dataclass(frozen=True)
class Spelling:
    """How a dataset names things. `renames` goes from its columns to known ones."""

    renames: Mapping[str, str | None] = field(default_factory=dict)
    tags: Tags = field(default_factory=Tags)

    def known_names(self, columns: Iterable[Any]) -> dict[str, str]:
        """For each known column that is among these, the name that it has there."""
        return _known_names(tuple(columns), tuple(self.renames.items()))


def check_renames(renames: Mapping[str, Any]) -> None:
    targets = [plain(new) for new in renames.values() if new not in IGNORED]
    for old, new in renames.items():
        if new not in IGNORED and not isinstance(new, str):
            raise StropError(f"columns should map '{old}' to a name or null, not {new!r:.60}.")
        if new not in IGNORED and targets.count(plain(new)) > 1:
            raise StropError(f"columns maps several columns to '{new}'.")


def check_found(renames: Mapping[str, Any], columns: Collection[Any]) -> None:
    found = {plain(name) for name in columns}
    for old, new in renames.items():
        if plain(old) not in found:
            raise missing_column(old, new, map(str, columns))


def missing_column(old: str, new: Any, found: Iterable[str]) -> StropError:
    names = {plain(name): name for name in found}
    hint = suggestion(old, names.values())
    if plain(new) in names:
        hint = f' It goes from the file\'s name to Strop\'s: {{"{new}": "{old}"}}.'
    return StropError(f"columns names '{old}', which no row has.{hint}")


def plain(name: Any) -> str:
    """A header without the case and spaces that people give it."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


@lru_cache(maxsize=1024)
def _known_names(
    columns: tuple[Any, ...], renames: tuple[tuple[str, str | None], ...]
) -> dict[str, str]:
    wanted = {plain(old): new for old, new in renames}
    chosen = {
        plain(wanted[plain(column)]): column
        for column in columns
        if wanted.get(plain(column)) not in IGNORED
    }
    # A column that was chosen by name puts the others of its meaning aside.
    taken = set(chosen).union(*(group for group in GROUPS if chosen.keys() & set(group)))
    for column in columns:
        name = plain(column)
        if name in KNOWN and name not in wanted and name not in taken:
            if name in chosen:
                raise StropError(f"the columns {chosen[name]!r} and {column!r} mean the same.")
            chosen[name] = column
    return chosen
