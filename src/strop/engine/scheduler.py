"""Decides which tokens of which sequences go into the next forward pass."""

from collections import deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

from strop.engine.pages import PagePool
from strop.engine.sequence import Sequence
from strop.kernels.layouts import PAGE


class Span(NamedTuple):
    """The tokens of a sequence from `start` to `end`, where a `guess` continues its own."""

    sequence: Sequence
    start: int
    end: int
    guess: list[int] = []  # noqa: RUF012

    def with_guess(self, guess: list[int]) -> "Span":
        return self._replace(end=self.end + len(guess), guess=guess)


class Scheduler:
    def __init__(
        self, pages: int, max_batch_size: int, max_step_tokens: int, virtual: int = 0
    ) -> None:
        self.pool = PagePool(pages, virtual)
        self.max_batch_size, self.max_step_tokens = max_batch_size, max_step_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def add(self, group: list[Sequence]) -> None:
        for start in range(0, len(group), self.max_batch_size):
            leader, *leader.siblings = group[start : start + self.max_batch_size]
            self.waiting.append(leader)

    def schedule(self) -> list[Span]:
        spans: list[Span] = []
        budget, preemptions = self.max_step_tokens, self.preemptions
        while budget and (
            len(spans) < len(self.running) or (preemptions == self.preemptions and self._admit())
        ):
            sequence = self.running[len(spans)]
            if not self.pool.grow(sequence, self.pool.length(sequence)):
                self._requeue(self.running.pop())
                self.preemptions += 1
                continue
            end = min(self.pool.length(sequence), sequence.computed + budget)
            # A layer writes all keys before it reads any, so this very step can reuse these pages.
            self.pool.publish(sequence, end)
            spans.append(Span(sequence, sequence.computed, end))
            budget -= end - sequence.computed
            sequence.computed = end
        return spans

    def fork(self, leader: Sequence) -> list[tuple[int, int]]:
        """Starts the siblings on their leader's prompt. Returns the (from, to) pages to copy."""
        copies, started = [], []
        for sibling in leader.siblings:
            if sibling.completion:
                continue
            self.pool.share_full_pages(leader, sibling)
            if not self.pool.grow(sibling, leader.computed):
                self._requeue(sibling)
                continue
            if leader.computed % PAGE:
                copies.append((leader.pages[-1], sibling.pages[-1]))
            sibling.computed = leader.computed
            started.append(sibling)
        after_leader = self.running.index(leader) + 1
        self.running[after_leader:after_leader] = started
        leader.siblings = []
        return copies

    def retire(self, sequences: Iterable[Sequence]) -> None:
        """Those of them that have ended."""
        if ended := [sequence for sequence in sequences if sequence.completion]:
            self._stop(ended)

    def cancel(self, sequences: set[Sequence]) -> None:
        self._stop(sequences)
        self.waiting = deque(sequence for sequence in self.waiting if sequence not in sequences)

    def restart(self, pages: int) -> None:
        """Forgets all keys and values. Sequences keep their tokens, and compute them again."""
        while self.running:
            self._requeue(self.running.pop())
        self.pool = PagePool(pages, self.pool.virtual)

    def _stop(self, sequences: Collection[Sequence]) -> None:
        for sequence in sequences:
            self.pool.release(sequence)
        stopped = set(sequences)
        self.running = [sequence for sequence in self.running if sequence not in stopped]

    def _admit(self) -> bool:
        if not self.waiting:
            return False
        sequence = self.waiting[0]
        batch = sum(1 + len(member.siblings) for member in (*self.running, sequence))
        if batch > self.max_batch_size:
            return False
        self.pool.reuse_prefix(sequence)
        # Without a spare page for each running sequence, the newcomer would soon be preempted.
        if not self.pool.grow(sequence, self.pool.length(sequence)) or self.pool.free < len(
            self.running
        ):
            self.pool.release(sequence)
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self.pool.release(sequence)
        self.waiting.appendleft(sequence)
