"""Plays episodes with the policy's current weights, on whichever ranks have an engine."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torch import Tensor

from strop.background import finished, in_background
from strop.data.conversation import Conversation
from strop.engine import Completion, Engine, Request
from strop.model import Model
from strop.model.updates import WeightUpdate
from strop.options import TrainOptions
from strop.ranks import balance, group_equal
from strop.rl.environments import World
from strop.rl.episode import Episode
from strop.rl.playing import Player

Played = dict[int, list[Episode]]  # one rank's groups, by the number of their prompt


class Sampler:
    def __init__(
        self, model: Model, options: TrainOptions, world: World, span: int, shares_weights: bool
    ) -> None:
        """Of every `span` ranks, the first has an engine. It may read the model's own weights."""
        self.model, self.options, self.world, self.ranks = model, options, world, model.ranks
        self.engine: Engine | None = None
        self.optimizer_state: Callable[[], list[Tensor]] = list
        self._span, self._shares_weights = span, shares_weights
        self._is_colocated = options.vllm_mode == "colocate" or not options.samples_answers
        self._sleep_level = 1 if options.sleep_level is None else options.sleep_level
        self._loaded: int | None = None  # the version that the engines have
        self._running: list[Future[Played]] = []

    def open(self, make_engine: Callable[[], Engine]) -> None:
        def start_engine() -> None:
            if self.ranks.rank % self._span == 0:
                self.engine = make_engine()
                self._player = Player(self.engine, self.world, self.options) if self.world else None

        with self._room():
            self.ranks.each(start_engine)

    def close(self) -> None:
        if self.engine:
            self.engine.close()

    def start(
        self, rows: list[Conversation], requests: list[Request], ahead: bool = False
    ) -> Future[Played]:
        # Weights never change under a generation.
        self.ranks.each(lambda: all(running.result() for running in self._running))
        update, play = self._due_update(), partial(self._play, rows, requests)
        own: Played = {}
        with self._room():
            self.ranks.each(partial(self._load, update))
            if ahead:
                self._running = [in_background(play)]
                return self._running[0]
            self.ranks.each(lambda: own.update(play()))
        return finished(own)

    def finish(self, future: Future[Played]) -> list[list[Episode]]:
        """Every rank gets all the groups."""
        groups = {n: group for part in self.ranks.each(future.result) for n, group in part.items()}
        return [groups[number] for number in range(len(groups))]

    def _due_update(self) -> WeightUpdate | None:
        if self._shares_weights or self._loaded == self.model.weights.version.updates:
            return None
        update = self.model.weight_update()
        self._loaded = update.version
        if self._is_colocated and self.options.offload_model:  # they are about to leave the device
            has_engine = self.engine is not None
            copies = [(n, t.to("cpu", copy=True)) for n, t in update.tensors if has_engine]
            return replace(update, tensors=copies)
        return update

    def _load(self, update: WeightUpdate | None) -> None:
        tensors = iter(update.tensors if update else ())
        try:
            if self.engine and self._is_colocated:
                self.engine.wake()
            if self.engine and update:
                self.engine.load_weights(replace(update, tensors=tensors))
        finally:
            deque(tensors, maxlen=0)  # all ranks take part in gathering sharded weights

    @contextmanager
    def _room(self) -> Iterator[None]:
        """A colocated engine and the trainer take turns with the device's memory."""
        if not self._is_colocated:
            yield
            return
        spare = self.optimizer_state() if self.options.offload_optimizer else []
        if self.options.offload_model:
            spare += self.model.memory(of_network=not self._shares_weights)
        with self.model.weights.offloaded(spare):
            self.ranks.gather(None)  # an engine may use other ranks' devices too
            try:
                yield
            finally:
                if self.engine and self._sleep_level:
                    self.engine.sleep(self._sleep_level)
            self.ranks.gather(None)
        if self._sleep_level == 2:
            self._loaded = None

    def _play(self, rows: list[Conversation], requests: list[Request]) -> Played:
        if not self.engine or not (numbers := self._share(requests)):
            return {}
        own = [requests[number] for number in numbers]
        if self._player:
            groups = self._player.play([rows[number] for number in numbers], own)
        else:
            groups = [list(map(_one_turn, group)) for group in self.engine.complete(own)]
        return dict(zip(numbers, groups, strict=True))

    def _share(self, requests: list[Request]) -> list[int]:
        families = group_equal(request.prompt_ids for request in requests)
        writing = requests[0].options.n * requests[0].options.max_new_tokens
        costs = [len(requests[family[0]].prompt_ids) + writing * len(family) for family in families]
        parts = balance(costs, self.ranks.size // self._span)
        return sorted(n for index in parts[self.ranks.rank // self._span] for n in families[index])


def _one_turn(completion: Completion) -> Episode:
    episode = Episode(token_ids=completion.token_ids)
    episode.add_turn(completion)
    return episode
