"""What every engine offers. An engine only has to start, advance and cancel sequences."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from strop.data.conversation import Message
from strop.data.layouts import read_messages
from strop.data.renderer import Renderer
from strop.engine.sequence import Completion, Request, Sequence
from strop.errors import StropError, located
from strop.model.updates import WeightUpdate
from strop.options import EngineOptions, SamplingOptions, parse_options

Prompt = str | list[Message] | list[int]


@dataclass(frozen=True)
class Delta:
    """New text for completion number `sample` of prompt number `prompt`."""

    prompt: int
    sample: int
    text: str
    completion: Completion | None  # set on the last delta


class Session:
    """For callers whose requests come and go while others run."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.unfinished: set[Sequence] = set()

    def submit(self, requests: list[Request], streams_text: bool = False) -> list[list[Sequence]]:
        """Each sequence gets its `completion` in a later `step`."""
        groups = self._engine._sequences(requests, streams_text)
        self._start(groups)
        return groups

    def resume(self, cancelled: list[Sequence]) -> None:
        """They go on from the tokens that they have."""
        self._start([[sequence] for sequence in cancelled])

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """Give all the sequences of a request together: they share its prompt's pass."""
        cancelled = {sequence for sequence in sequences if not sequence.completion}
        self.unfinished -= cancelled
        with self._engine._lock:
            self._engine._cancel(cancelled)

    def step(self) -> None:
        with self._engine._lock:
            self._engine._require_awake()
            self._engine._step()
        self.unfinished = {sequence for sequence in self.unfinished if not sequence.completion}

    def _start(self, groups: list[list[Sequence]]) -> None:
        with self._engine._lock:
            self._engine._require_awake()
            self.unfinished.update(sequence for group in groups for sequence in group)
            try:
                self._engine._start(groups)
            except BaseException:
                self.cancel(sequence for group in groups for sequence in group)
                raise


class Engine(ABC):
    def __init__(self, renderer: Renderer, options: EngineOptions, vocabulary: int) -> None:
        """`vocabulary` is how many token ids the model takes."""
        self.renderer, self.options, self.vocabulary = renderer, options, vocabulary
        self._lock = threading.RLock()  # calls from several threads share the batch
        self._asleep = False
        # An engine for which counting is slow may give a `kept` of 0 once this is turned off.
        self.counts_kept = True

    def generate(self, prompts: Iterable[Prompt], **sampling: Any) -> list[list[Completion]]:
        """`n` completions for each prompt. The keywords are those of `SamplingOptions`.

        Messages go through the chat template. Text and token ids are continued as they are.
        """
        return self.complete(self._requests(prompts, sampling))

    def stream(self, prompts: Iterable[Prompt], **sampling: Any) -> Iterator[Delta]:
        """Like `generate`, piece by piece. Closing the iterator cancels what is left."""
        return self._deltas(self._sequences(self._requests(prompts, sampling), streams_text=True))

    def complete(self, requests: list[Request]) -> list[list[Completion]]:
        """Like `generate`, for requests that each have their own options and seed."""
        groups = self._sequences(requests, streams_text=False)
        for _ in self._run(groups):
            pass
        return [[_unless_failed(s.completion) for s in group if s.completion] for group in groups]

    @contextmanager
    def session(self) -> Iterator[Session]:
        """Leaving it cancels what has not finished."""
        session = Session(self)
        try:
            yield session
        finally:
            session.cancel(session.unfinished)

    @property
    def longest(self) -> int:
        """The most tokens in a prompt and its completion."""
        return self.renderer.context_length

    def cache_use(self) -> tuple[int, int]:
        """Pages of the KV cache that sequences hold, and all pages."""
        return 0, 0

    def check_logprobs(self, options: SamplingOptions) -> None:  # noqa: B027
        """Raises if its log-probs under these options would be NaN."""

    def require_running(self) -> None:  # noqa: B027
        """Raises if a process that it needs has ended."""

    @abstractmethod
    def update_weights(self) -> None:
        """Drops all that came from older weights. An engine does this itself when they change."""

    @abstractmethod
    def load_weights(self, update: WeightUpdate) -> None:
        """For an awake engine with weights of its own. Later completions carry the version."""

    def sleep(self, level: int = 1) -> None:
        """Gives back the KV cache. Its own weights move to the host, or at level 2 are dropped."""
        self._asleep = True

    def wake(self) -> None:
        """Updated weights that were dropped are missing until `load_weights`."""
        self._asleep = False

    def close(self) -> None:  # noqa: B027
        """Ends the processes and connections that the engine has."""

    @abstractmethod
    def _start(self, groups: list[list[Sequence]]) -> None:
        """Queues sequences. Those in one group have the same prompt."""

    @abstractmethod
    def _step(self) -> None:
        """Makes some progress on the queued sequences."""

    @abstractmethod
    def _cancel(self, sequences: set[Sequence]) -> None: ...

    def _run(self, groups: list[list[Sequence]]) -> Iterator[None]:
        with self.session() as session:
            session._start(groups)
            while session.unfinished:
                session.step()
                yield

    def _deltas(self, groups: list[list[Sequence]]) -> Iterator[Delta]:
        open_places = {(p, s): one for p, group in enumerate(groups) for s, one in enumerate(group)}
        for _ in self._run(groups):
            for place, sequence in list(open_places.items()):
                with self._lock:
                    completion, text = sequence.completion, sequence.take_text()
                if completion:
                    del open_places[place]
                if completion or text:
                    yield Delta(*place, text, completion and _unless_failed(completion))

    def _require_awake(self) -> None:
        if self._asleep:
            raise StropError("The engine is asleep. Call wake() first.")

    def _sequences(self, requests: list[Request], streams_text: bool) -> list[list[Sequence]]:
        limit, vocabulary = self.renderer.context_length, self.vocabulary
        groups, seen = [], Counter[tuple[int | None, ...]]()
        for number, request in enumerate(requests):
            ids, count = request.prompt_ids, request.options.n
            if not 0 < len(ids) < limit:
                raise StropError(
                    f"Prompt {number} has {len(ids)} tokens; the model takes 1 to {limit - 1}."
                )
            if min(ids) < 0 or max(ids) >= vocabulary:
                raise StropError(f"Prompt {number} has a token id outside 0 to {vocabulary - 1}.")
            # A prompt that is repeated under one seed gets further samples, not the same again.
            seen[key := (request.options.seed, *ids)] += count
            indices = range(seen[key] - count, seen[key])
            groups.append([Sequence(request, i, self.renderer, streams_text) for i in indices])
        return groups

    def _requests(self, prompts: Iterable[Prompt], sampling: Mapping[str, Any]) -> list[Request]:
        options = parse_options(SamplingOptions, sampling)
        prompts = [prompts] if isinstance(prompts, str) else prompts
        requests = []
        for number, prompt in enumerate(prompts):
            with located(f"Prompt {number}"):
                requests.append(Request(self._token_ids(prompt), options))
        return requests

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.renderer.text_ids(prompt)
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(prompt, list | tuple):
            raise StropError("expected text, messages or token ids. Put a single prompt in a list.")
        if all(isinstance(token, Integral) for token in prompt):
            return [int(token) for token in prompt]
        return self.renderer.prompt_ids(read_messages(list(prompt)))


def _unless_failed(completion: Completion) -> Completion:
    if completion.error:
        raise StropError(completion.error)
    return completion
