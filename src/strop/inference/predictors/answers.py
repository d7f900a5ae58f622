"""Generates responses. New rows join the engine's batch as soon as others leave it."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

from strop.data.conversation import Conversation, Tool
from strop.data.encoder import Encoder
from strop.data.length import keep_end
from strop.data.renderer import Renderer
from strop.data.templates.calls import CALL_TAGS
from strop.engine import Completion, Engine, Request, load_engine
from strop.engine.protocol import Session
from strop.engine.sequence import Sequence
from strop.errors import StropError
from strop.inference.metrics import parsed_answer, reference_calls
from strop.inference.predictors.base import Line, Predictor, too_long
from strop.inference.rows import NumberedRow
from strop.runs.folder import Record

# Lines are written in order, so finished rows wait behind a slow one. This bounds their memory.
MOST_BATCHES_AHEAD = 64


@dataclass(eq=False)
class _Slot:
    number: int
    place: str
    line: Record  # whole, once no sequences are left
    sequences: list[Sequence] = field(default_factory=list)
    tools: list[Tool] | None = None


class Answers(Predictor):
    def read(self, row: NumberedRow) -> Conversation:
        return row.read("grpo")  # as RL does, which keeps the answer out of the prompt

    def predict(self, rows: Iterator[NumberedRow]) -> Iterator[Line]:
        with closing(load_engine(self.options)) as engine:
            engine.counts_kept = False
            if self.options.logprobs:
                engine.check_logprobs(self.sampling)
            yield from self._answer(rows, engine)

    def _answer(self, rows: Iterator[NumberedRow], engine: Engine) -> Iterator[Line]:
        options = self.options
        encoder = Encoder(engine.renderer, options.as_training("grpo"))
        slots, running = deque[_Slot](), list[_Slot]()
        most_slots = MOST_BATCHES_AHEAD * options.sequences_at_once
        with engine.session() as session:
            # A fault of the options, such as a bad schema, is the job's and not each row's.
            session.cancel(session.submit([Request([0], self.sampling)])[0])
            while True:
                # A second batch waits in the engine, in case all of the first ends in one step.
                while (
                    len(session.unfinished) < 2 * options.sequences_at_once
                    and len(slots) < most_slots
                    and (row := next(rows, None))
                ):
                    slots.append(slot := self._start(row, encoder, engine, session))
                    running += [slot] if slot.sequences else []
                if not slots:
                    return
                if running:
                    session.step()
                for slot in running:
                    if all(sequence.completion for sequence in slot.sequences):
                        self._finish(slot, engine.renderer)
                running = [slot for slot in running if slot.sequences]
                while slots and not slots[0].sequences:
                    slot = slots.popleft()
                    yield slot.number, slot.line

    def _start(self, row: NumberedRow, encoder: Encoder, engine: Engine, session: Session) -> _Slot:
        options, context, reach = self.options, engine.renderer.context_length, 0
        try:
            conversation = self.read(row)
            ids = whole = encoder.prompt_ids(conversation)
            if len(ids) > (limit := min(options.max_length or context, context - 1)):
                if not options.truncate:
                    raise too_long(len(ids), limit)
                room = context - min(options.max_new_tokens, context // 2)  # for the response too
                ids = keep_end(ids, min(limit, room), engine.renderer.tokenizer.bos_token_id)
            reach = min(len(ids) + options.max_new_tokens, context)
            # With a seed for each row, its samples depend on no other row, even an equal one.
            own = {"seed": options.seed << 40 | row.number, "max_new_tokens": reach - len(ids)}
            [sequences] = session.submit([Request(ids, self.sampling.model_copy(update=own))])
        except StropError as error:
            engine.require_running()
            if reach > engine.longest:  # too small a cache is the job's fault, not the row's
                raise
            return _Slot(row.number, row.row.place, self.failure(row, error))
        line: Record = {"prompt": conversation.written_prompt, "prompt_tokens": len(ids)}
        line |= {"truncated": True} if ids is not whole else {}
        line |= {"reference": conversation.solution} if conversation.solution is not None else {}
        if calls := reference_calls(conversation):
            line["reference_tool_calls"] = calls
        if conversation.tools:
            line["tools"] = [tool["function"]["name"] for tool in conversation.tools]
        line |= self.other_columns(row, conversation)
        return _Slot(row.number, row.row.place, line, sequences, conversation.tools)

    def _finish(self, slot: _Slot, renderer: Renderer) -> None:
        completions = [sequence.completion for sequence in slot.sequences if sequence.completion]
        for sequence, completion in zip(slot.sequences, completions, strict=True):
            if sequence.is_abandoned and completion.error:  # once written, it would not be retried
                raise StropError(f"{slot.place}: {completion.error}")
        samples = [self._details(one, renderer, slot) for one in completions]
        first: Record = {"response": completions[0].text}
        if len(samples) == 1:
            slot.line = first | samples[0] | slot.line
        else:
            texts = [completion.text for completion in completions]
            slot.line = first | {"responses": texts} | slot.line | {"samples": samples}
        slot.sequences = []

    def _details(self, completion: Completion, renderer: Renderer, slot: _Slot) -> Record:
        details: Record = {
            "finish_reason": completion.finish_reason,
            "completion_tokens": len(completion.token_ids),
        }
        if completion.error:
            details["error"] = completion.error
        # Without tools, bare JSON that looks like a call is an answer.
        is_tagged = any(tags.opening and tags.opening in completion.text for tags in CALL_TAGS)
        may_call = is_tagged or slot.tools or "reference_tool_calls" in slot.line
        if may_call and (calls := parsed_answer(completion.text, slot.tools).get("tool_calls")):
            details["tool_calls"] = calls
        if self.options.logprobs or self.options.top_logprobs:
            details |= {"token_ids": completion.token_ids, "logprobs": completion.logprobs}
        if self.options.top_logprobs:
            details["top_logprobs"] = [
                [{"id": i, "token": renderer.decode([i], True), "logprob": p} for i, p in best]
                for best in completion.top_logprobs
            ]
        return details
