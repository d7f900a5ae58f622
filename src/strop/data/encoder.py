"""Conversation -> token ids, with the spans that have loss."""

from __future__ import annotations

from array import array
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from strop.data.conversation import Conversation, Message
from strop.data.draft import Draft, Span, Terminator, TokenIds
from strop.errors import StropError
from strop.options import DataOptions

if TYPE_CHECKING:
    from strop.data.renderer import Renderer


class _Turn(NamedTuple):
    prompt: str
    answer: str
    end: Terminator
    is_trained: bool


class Encoder:
    """Each answer is trained after the very ids that would prompt it.

    Turns share a sample as long as the template only appends. Where it rewrites earlier turns, a
    new sample starts.
    """

    def __init__(self, renderer: Renderer, options: DataOptions) -> None:
        self.renderer, self.options = renderer, options
        tokenizer = renderer.tokenizer
        self._bos: str = tokenizer.bos_token if renderer.adds_bos else ""
        markers = (tokenizer.added_tokens_decoder[token] for token in renderer.marker_ids)
        self._openers = tuple(marker.content for marker in markers if marker.special)

    def drafts(self, conversation: Conversation) -> list[Draft]:
        if self.options.classifies:
            return [Draft(self.whole_ids(conversation), [])]
        if conversation.text is not None:
            return [self._document(conversation.text)]
        if self.options.samples_answers:
            return [Draft(array("i", self.prompt_ids(conversation)), [])]
        drafts = self._chat(conversation, conversation.messages)
        if self.options.stage == "sft":
            return drafts
        if conversation.rejected is None:
            return [draft._replace(preferred=conversation.desirable) for draft in drafts]
        worse = self._chat(conversation, conversation.prompt + conversation.rejected)
        sides = (True, drafts), (False, worse)
        return [draft._replace(preferred=side) for side, some in sides for draft in some]

    def whole_ids(self, conversation: Conversation) -> TokenIds:
        """What a score head judges: a text, a prompt, or a conversation up to its last answer."""
        if conversation.text is not None:
            return array("i", self.renderer.text_ids(conversation.text))
        messages = conversation.messages
        if messages[-1]["role"] != "assistant":
            return array("i", self.prompt_ids(conversation))
        (turn,) = self._turns(conversation, messages, {len(messages) - 1: True})
        texts = [turn.prompt, turn.prompt + turn.answer]
        return self._closed(turn, *self.renderer.pieces.encode(texts))[0]

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        if self._is_raw(conversation):
            return self.renderer.text_ids(conversation.messages[0]["content"])
        variables = conversation.template_variables
        return self.renderer.prompt_ids(conversation.prompt, conversation.tools, **variables)

    def _is_raw(self, conversation: Conversation) -> bool:
        """A text that opens with the template's own tokens has been through it already."""
        first = conversation.messages[0]["content"]
        is_lone_text = conversation.prompt_is_text and conversation.answer_start == 1
        return conversation.is_raw or (is_lone_text and first.startswith(self._openers))

    def _document(self, text: str) -> Draft:
        (ids,) = self.renderer.pieces.encode([self._with_bos(text)])
        if ids[-1:].tolist() != self.renderer.eos_ids[:1]:
            ids.extend(self.renderer.eos_ids[:1])
        return Draft(ids, [Span(1, len(ids))])

    def _with_bos(self, text: str) -> str:
        return self._bos + text.removeprefix(self._bos)

    def _chat(self, conversation: Conversation, messages: list[Message]) -> list[Draft]:
        turns = self._turns(conversation, messages, self._trained(conversation, messages))
        texts = [text for turn in turns for text in (turn.prompt, turn.prompt + turn.answer)]
        encoded = self.renderer.pieces.encode(texts)
        drafts: list[Draft] = []
        done = array("i")  # the previous turn's ids, up to its end
        for turn, prompt, whole in zip(turns, encoded[::2], encoded[1::2], strict=True):
            ids, end = self._closed(turn, prompt, whole)
            start, spans = len(prompt), []
            continues = bool(drafts) and len(done) <= start and ids[: len(done)] == done
            new = len(done) if continues else self._after_earlier_turns(done, prompt)
            if continues:
                spans = drafts.pop().spans
            elif drafts:  # for truncation, the rewritten turns are like one earlier answer
                spans = [Span(0, new, has_loss=False)]
            if self.options.train_on_prompt:
                spans.append(Span(new, start, is_answer=False))
            spans.append(Span(start, end, has_loss=turn.is_trained))
            drafts.append(Draft(ids, spans))
            done = ids[:end]
        return [draft for draft in drafts if draft.trained]

    def _turns(
        self, conversation: Conversation, messages: list[Message], trained: dict[int, bool]
    ) -> list[_Turn]:
        renderer = self.renderer
        if self._is_raw(conversation):
            prompt, answer = self._with_bos(messages[0]["content"]), messages[-1]["content"]
            end = (
                renderer.tokenizer.eos_token_id
                if conversation.is_raw
                else renderer.answer_end.token
            )
            last = next(reversed(renderer.pieces.encode([answer.rstrip()])[0]), None)
            is_closed = last in renderer.stop_ids
            return [_Turn(prompt, answer, Terminator(last if is_closed else end, is_closed), True)]
        prepared = renderer.template.prepare(messages, conversation.tools)
        variables = conversation.template_variables
        variables = variables | {"tools": conversation.tools} if conversation.tools else variables
        turns = []
        for index, is_trained in trained.items():
            texts = renderer.template.turn(
                prepared[: len(prepared) - len(messages) + index + 1], **variables
            )
            end = renderer.call_end if "tool_calls" in messages[index] else renderer.answer_end
            turns.append(_Turn(*texts, end, is_trained))
        return turns

    def _trained(self, conversation: Conversation, messages: list[Message]) -> dict[int, bool]:
        """The answers to encode, by index. One without loss is there only if its place matters."""
        options = self.options
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        if not answers:
            raise StropError("nothing to train on: there is no assistant message.")
        asked = next((i for i, m in enumerate(messages) if m["role"] == "user"), 0)
        everything = options.stage == "sft" and (
            conversation.trains_history or options.train_on_prompt
        )
        first = max(asked + 1, 0 if everything else conversation.answer_start)
        if first > answers[-1]:
            raise StropError(
                "the answer has no prompt before it, or the prompt no answer after it."
            )
        flags = {i: messages[i].get("loss", True) for i in answers if i >= first}
        if not any(flags.values()):
            raise StropError("nothing to train on: every answer has its loss turned off.")
        if options.mask_history:
            last = max(index for index, flag in flags.items() if flag)
            flags = {index: index == last for index in flags if index <= last}
        if not options.train_on_prompt and options.truncation_strategy != "balanced":
            flags = {index: True for index, flag in flags.items() if flag}
        for index, flag in flags.items():
            if (
                flag
                and not messages[index]["content"].strip()
                and "tool_calls" not in messages[index]
            ):
                raise StropError("an answer is empty.")
        return flags

    def _closed(self, turn: _Turn, prompt: TokenIds, ids: TokenIds) -> tuple[TokenIds, int]:
        """Ids that start with the prompt's and hold the terminator, and where that ends."""
        if not prompt:
            raise StropError("an answer's prompt is empty.")
        if ids[: len(prompt)] != prompt:  # a token straddles the boundary
            ids = prompt + self._continuation(turn.answer)
        token, is_rendered = turn.end
        if is_rendered:
            for end in range(len(ids), len(prompt), -1):
                if ids[end - 1] == token:
                    return ids, end
        if token is not None:
            ids.append(token)
        return ids, len(ids)

    def _continuation(self, answer: str) -> TokenIds:
        for anchor in self._anchors:
            before, ids = self.renderer.pieces.encode([anchor, anchor + answer])
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return self.renderer.pieces.encode([answer])[0]

    @cached_property
    def _anchors(self) -> list[str]:
        """Texts after which another gets no space before it, as SentencePiece gives one alone."""
        encode, anchors = self.renderer.pieces.encode, []
        for anchor in ("", "\n", self.renderer.tokenizer.eos_token or ""):
            first, before, second = encode(["a", anchor, f"{anchor}b"])
            if self.renderer.decode([*first, *second[len(before) :]]).endswith("ab"):
                anchors.append(anchor)
        return anchors

    def _after_earlier_turns(self, done: TokenIds, prompt: TokenIds) -> int:
        """Where a rewritten prompt gets to what no earlier sample has had loss on."""
        if not done:
            return 1
        stops = set(self.renderer.stop_ids)
        ends = [1, *(index + 1 for index, token in enumerate(prompt) if token in stops)]
        after_turns = ends[min(sum(token in stops for token in done), len(ends) - 1)]
        differences = (i for i, (a, b) in enumerate(zip(done, prompt, strict=False)) if a != b)
        return max(after_turns, next(differences, min(len(done), len(prompt))))
