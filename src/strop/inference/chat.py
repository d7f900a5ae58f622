"""A conversation with a model, which keeps within the model's context."""

from collections.abc import Generator

from strop.console import say
from strop.data.conversation import Message
from strop.data.layouts import read_messages
from strop.engine import Request, load_engine
from strop.errors import StropError
from strop.inference.tasks import task_of
from strop.options.inference import ChatOptions

ANSWER_SHARE = 4  # old turns go once they leave an answer less than this part of the context


class Chat:
    def __init__(self, options: ChatOptions) -> None:
        if (task := task_of(options)) != "causal_lm":
            raise StropError(f"A model of task_type {task} can't chat. Give infer a dataset.")
        if options.n > 1:
            raise StropError("A chat has one answer at a time: leave n out.")
        self.engine, self.sampling = load_engine(options), options.sampling
        self.engine.counts_kept = False
        self.system: str | None = None  # in place of the one that the model was loaded with
        self.history: list[Message] = []
        self.finish_reason: str | None = None  # of the last answer, unless it was stopped

    def answer(self, text: str) -> Generator[str]:
        """Yields what each step adds, even nothing. If it is closed, the answer so far counts."""
        history, ids = self._fitted(self.history + read_messages([_said("user", text)]))
        room = {"max_new_tokens": min(self.sampling.max_new_tokens, self.engine.longest - len(ids))}
        shown, self.finish_reason = "", None
        with self.engine.session() as session:
            request = Request(ids, self.sampling.model_copy(update=room))
            [[sequence]] = session.submit([request], streams_text=True)
            try:
                while not (completion := sequence.completion):
                    session.step()
                    shown += (new := sequence.take_text())
                    yield new
                self.finish_reason = completion.finish_reason
            finally:
                if shown or sequence.completion:
                    self.history = history + read_messages([_said("assistant", shown)])
        if completion.error:
            raise StropError(completion.error)

    def _fitted(self, history: list[Message]) -> tuple[list[Message], list[int]]:
        longest = self.engine.longest
        limit = longest - min(self.sampling.max_new_tokens, longest // ANSWER_SHARE)
        system = [] if self.system is None else [_said("system", self.system)]
        for start in range(0, len(history), 2):
            if len(ids := self.engine.renderer.prompt_ids(system + history[start:])) <= limit:
                break
        if len(ids) >= longest:
            raise StropError(
                f"That message takes {len(ids):,} tokens, and the context holds {longest:,}. "
                "It was not sent."
            )
        if start:
            oldest = "exchange" if start == 2 else f"{start // 2} exchanges"
            say(f"(The context of {longest:,} tokens is full: forgetting the oldest {oldest}.)")
        return history[start:], ids


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}
