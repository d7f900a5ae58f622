"""Rows -> examples, a batch at a time. This is the work that is spread over the cores."""

from __future__ import annotations

import hashlib
import json
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from strop.data.conversation import Conversation, Message, Tool
from strop.data.dataset import AddedTokens, Entry
from strop.data.draft import Draft
from strop.data.encoder import Encoder
from strop.data.layouts import Spelling, read_conversation
from strop.data.length import split, truncate
from strop.data.problems import MALFORMED, Problem
from strop.data.reading import Row, RowBatch
from strop.data.shelf import wrap
from strop.errors import StropError
from strop.options import DataOptions

if TYPE_CHECKING:
    from strop.data.renderer import Renderer


@dataclass
class ExampleBatch:
    entries: list[bytes | Entry] = field(default_factory=list)
    facts: list[tuple[int, ...]] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    rows: int = 0
    checksum: int = 0
    labels: set[str] = field(default_factory=set)
    columns: dict[str, None] = field(default_factory=dict)  # as ordered sets
    unused: dict[str, None] = field(default_factory=dict)
    added_tokens: AddedTokens = field(default_factory=AddedTokens)
    preludes: set[Any] = field(default_factory=set)


class ExampleMaker:
    def __init__(
        self,
        renderer: Renderer,
        options: DataOptions,
        tools: list[Tool] | None,
        keeps_prompts: bool,
    ) -> None:
        """`tools` are offered in every row. `keeps_prompts` also keeps rows as RL reads them."""
        self.renderer, self.options = renderer, options
        self.tools, self.keeps_prompts = tools, keeps_prompts
        self.encoder = Encoder(renderer, options)
        self._added_ids = frozenset(renderer.tokenizer.added_tokens_decoder)
        room = renderer.context_length - options.samples_answers  # a prompt needs a token after it
        self.limit = min(options.max_length or room, room)

    def __call__(self, batch: RowBatch) -> ExampleBatch:
        made = ExampleBatch(rows=len(batch.rows), preludes=self.renderer.template.preludes)
        for number, row in batch.rows:
            made.columns |= dict.fromkeys(row.cells)
            try:
                if row.flaw:
                    raise StropError(row.flaw)
                conversation = asked = self._read(number, row, batch.spelling, self.options.task)
                if self.keeps_prompts and not self.options.samples_answers:
                    asked = self._read(number, row, batch.spelling, "grpo")
                kept = asked if self.keeps_prompts or self.options.samples_answers else None
                self._add(conversation, kept, batch.origin, made)
            except (StropError, RecursionError) as error:
                cause = str(error) if isinstance(error, StropError) else "too deeply nested."
                made.problems.append(Problem(number, row.place, "skipped", MALFORMED, cause))
        return made

    def _read(self, number: int, row: Row, spelling: Spelling, task: str) -> Conversation:
        conversation = read_conversation(row.cells, spelling, task)
        conversation.row, conversation.place = number, row.place
        conversation.tools = self.tools or conversation.tools
        return conversation

    def _add(
        self, conversation: Conversation, kept: Conversation | None, origin: int, made: ExampleBatch
    ) -> None:
        row, place = conversation.row, conversation.place
        if not self.options.samples_answers:  # rewards get every column
            made.unused |= dict.fromkeys(conversation.unused)
        made.columns |= dict.fromkeys(kept.cells if kept else ())
        if self.options.stage == "sft" and conversation.desirable is False:
            cause = "its label says that the answer is bad. Stage kto can learn from it."
            made.problems.append(Problem(row, place, "dropped", "labelled false", cause))
            return
        drafts = self.encoder.drafts(conversation)
        examples = [drafts]
        if (length := _longest(drafts)) > self.limit:
            action, examples = self._shorten(conversation, drafts)
            cause = f"it has {length:,} tokens, and the limit is {self.limit:,}."
            if action == "dropped" and self.options.truncation_strategy != "drop":
                cause += " Truncating it leaves no answer to train on."
            made.problems.append(Problem(row, place, action, f"over {self.limit:,} tokens", cause))
        keys, columns = _prompt_keys(conversation), kept and _plain_text(kept.cells)
        if self.options.classifies and examples:
            made.labels.add(conversation.target)
        for drafts in examples:
            samples, tokens, loss_tokens = [], 0, 0
            for draft in drafts:
                ids, trained = draft.token_ids, draft.trained
                samples.append((ids.tobytes(), trained, draft.preferred))
                tokens += len(ids)
                made.added_tokens.read |= self._added_ids.intersection(ids)
                for start, end in trained:
                    loss_tokens += end - start
                    made.added_tokens.written |= self._added_ids.intersection(ids[start:end])
            made.entries.append(wrap((row, place, samples, conversation.target, kept)))
            made.checksum = zlib.crc32(
                repr((conversation.target, columns, [s[1:] for s in samples])).encode()
                + b"".join(s[0] for s in samples),
                made.checksum,
            )
            made.facts.append((0, origin, _longest(drafts), tokens, loss_tokens, *keys))

    def _shorten(
        self, conversation: Conversation, drafts: list[Draft]
    ) -> tuple[str, list[list[Draft]]]:
        """What is done to a long row, and the examples that are left of it."""
        if conversation.text is not None and not self.options.classifies:
            parts = split(drafts[0], self.limit, self.renderer.adds_bos)
            return "split", [[part] for part in parts]
        if self.options.truncation_strategy != "drop":
            cut = truncate(drafts, self.limit, self.options, self.renderer.tokenizer.bos_token_id)
            cut = [draft for draft in cut if draft.trains_an_answer or not drafts[-1].spans]
            if {draft.preferred for draft in cut} == {draft.preferred for draft in drafts}:
                return "truncated", [cut]
        return "dropped", []


def _plain_text(cells: dict[str, Any]) -> str:
    """Those that are text, numbers or lists and objects of them, and so the same in any process."""
    texts = []
    for value in cells.values():
        with suppress(TypeError, ValueError):
            texts.append(json.dumps(value))
    return "".join(texts)


def _longest(drafts: list[Draft]) -> int:
    return max(len(draft.token_ids) for draft in drafts)


def _prompt_keys(conversation: Conversation) -> tuple[int, int]:
    """Hashes of the first user message, and of all before the last answer but a system message."""
    if conversation.text is not None:
        return (_hash([{"content": conversation.text}]),) * 2
    turns = [message for message in conversation.prompt if message["role"] != "system"]
    last = _hash(turns)
    return (_hash([m for m in turns if m["role"] == "user"][:1]) if len(turns) > 1 else last), last


def _hash(messages: list[Message]) -> int:
    text = "\0".join(message["content"].strip() for message in messages)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
