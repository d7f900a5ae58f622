"""The Engine protocol, over requests to a server. Each request is read by a thread of its own."""

import copy
import secrets
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from strop.data.renderer import Renderer
from strop.engine.protocol import Engine
from strop.engine.remote.server import Server
from strop.engine.sequence import Sequence
from strop.errors import StropError, first_line
from strop.model.updates import WeightUpdate
from strop.options import EngineOptions
from strop.ranks import group_equal

MOST_REQUESTS = 128  # at once. What comes beyond them goes together in the next.
REQUEST_TOKENS, COMPLETION_COST = 500_000, 16  # keep a request within the server's limits
STEP_SECONDS = 0.05  # that a step waits for news
Groups = list[list[Sequence]]


@dataclass(eq=False)
class _Call:
    groups: Groups
    thread: threading.Thread = field(init=False)
    caller: int = field(default_factory=threading.get_ident)
    wanted: set[Sequence] = field(default_factory=set)


class RemoteEngine(Engine):
    def __init__(self, server: Server, renderer: Renderer, options: EngineOptions) -> None:
        source, renderer = server.source, copy.copy(renderer)
        renderer.context_length = min(renderer.context_length, server.card["context_length"])
        rows = source.config().get_text_config().vocab_size
        super().__init__(renderer, options, max(rows, len(renderer.tokenizer)))
        self.server = server
        self._queued: list[Groups] = []  # the parts of each must go in one request
        self._calls: set[_Call] = set()
        self._news = SimpleQueue[tuple[_Call, list[dict[str, Any]] | Exception | None]]()

    def update_weights(self) -> None:
        """The server drops its caches with every update."""

    def load_weights(self, update: WeightUpdate) -> None:
        self.server.load(update)

    def sleep(self, level: int = 1) -> None:
        """The server's memory is its own. At level 2, the host's copy of the update is dropped."""
        super().sleep(level)
        if level == 2:
            self.server.drop_update()

    def close(self) -> None:
        self.server.close()
        for call in list(self._calls):
            call.thread.join(1)

    def _start(self, groups: Groups) -> None:
        for group in groups:
            if len(group) != group[0].options.n or group[0].logprobs:
                raise StropError("A rollout server can't resume a cancelled completion.")
            for sequence in group:
                sequence.constraint = None  # the server follows it
        equal = group_equal(group[0].token_ids for group in groups)
        self._queued += [[groups[index] for index in indices] for indices in equal]

    def _cancel(self, sequences: set[Sequence]) -> None:
        self._queued = [f for f in self._queued if not all(map(sequences.issuperset, f))]
        for call in self._calls:
            call.wanted -= sequences

    def _step(self) -> None:
        while self._queued and len(self._calls) < MOST_REQUESTS:
            self._send(self._take_queued())
        with suppress(Empty):
            for _ in range(max(self._news.qsize(), 1)):
                call, news = self._news.get(timeout=STEP_SECONDS)
                if isinstance(news, list):
                    self._record(call, news)
                    continue
                self._calls.remove(call)
                if call.wanted:
                    self._fail(call, news or StropError("The server left completions unfinished."))

    def _take_queued(self) -> Groups:
        size, count = 0, 0
        for family in self._queued:
            size += sum(group[0].prompt_length + COMPLETION_COST * len(group) for group in family)
            if count and size > REQUEST_TOKENS:
                break
            count += 1
        taken, self._queued = self._queued[:count], self._queued[count:]
        return [group for family in taken for group in family]

    def _send(self, groups: Groups) -> None:
        call = _Call(groups, wanted={sequence for group in groups for sequence in group})
        body = {
            "trainer": self.server.trainer,
            "requests": [_request(group[0]) for group in groups],
            "stop_ids": self.renderer.stop_ids,
            "stream": any(sequence.decodes_eagerly for sequence in call.wanted),
        }
        call.thread = threading.Thread(target=self._follow, args=(call, body), daemon=True)
        self._calls.add(call)
        call.thread.start()

    def _follow(self, call: _Call, body: dict[str, Any]) -> None:
        def attempt() -> None:
            name, version = self.server.weights
            with closing(self.server.link.lines("/generate", body | {"weights": name})) as lines:
                for line in lines:
                    samples = line.get("samples", [])
                    if any(sample["version"] != version for sample in samples):
                        raise StropError(f"{self.server.link.name} sampled from other weights.")
                    if not call.wanted:
                        return
                    if samples:
                        self._news.put((call, samples))

        try:
            self.server.persist(attempt)
            self._news.put((call, None))
        except Exception as error:
            self._news.put((call, error))

    def _record(self, call: _Call, samples: list[dict[str, Any]]) -> None:
        for sample in samples:
            if (sequence := call.groups[sample["request"]][sample["sample"]]) in call.wanted:
                _extend(sequence, sample)
                if sequence.completion:
                    call.wanted.remove(sequence)

    def _fail(self, call: _Call, error: Exception) -> None:
        """Another thread's step may be the one that hears of it."""
        for sequence in call.wanted:
            sequence.fail(first_line(error), -1)
        if call.caller == threading.get_ident():
            raise error


def _request(sequence: Sequence) -> dict[str, Any]:
    options = sequence.options.model_dump(mode="json", exclude_defaults=True)
    options.setdefault("seed", secrets.randbits(63))  # a restarted server must draw the same again
    return {"prompt_ids": sequence.token_ids[: sequence.prompt_length], "options": options}


def _extend(sequence: Sequence, sample: dict[str, Any]) -> None:
    """After a restart, the tokens that a stream has had come again."""
    tokens, version = sample["token_ids"], sample["version"]
    known = sequence.token_ids[sequence.prompt_length + sample["start"] :][: len(tokens)]
    if known != tokens[: len(known)]:
        sequence.fail("The rollout server restarted, and then went on differently.", version)
    for place in range(len(known), len(tokens)):
        if sequence.completion:  # this tokenizer may see a stop string that the server's can't
            return
        if sample["top_logprobs"]:
            sequence.top_logprobs.append([(t, p) for t, p in sample["top_logprobs"][place]])
        sequence.append(tokens[place], sample["logprobs"][place], sample["kept"][place], version)
    if sequence.completion or not sample["finish_reason"]:
        return
    sequence.text.update(final=True, may_stop=False)
    sequence._finish(sample["finish_reason"], version, sample["error"])
