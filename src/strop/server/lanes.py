"""The two kinds of served model: one that writes, and one that reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strop.engine import Engine
from strop.engine.protocol import Session
from strop.engine.sampler import NOT_FINITE
from strop.engine.sequence import Sequence
from strop.inference.tasks import Encoded, Reranker
from strop.inference.tasks.task import Task
from strop.server.dialect import Dialect
from strop.server.errors import ApiError
from strop.server.jobs import Job, Lane, News
from strop.server.logprobs import Spelling
from strop.server.metrics import Metrics

TASK_STEP_TOKENS = 8192  # between two looks at who has come and who has left


class Update(NamedTuple):
    """What one step added to a completion."""

    choice: int
    text: str
    sequence: Sequence  # its lists only grow, so the HTTP thread may read them up to `tokens`
    tokens: int  # so far
    finish_reason: str | None


@dataclass(slots=True)
class _Progress:
    choice: int
    sequence: Sequence
    tokens: int = 0


class WritingLane(Lane):
    jobs: dict[Job, list[_Progress]]  # of the completions that have not ended

    def __init__(self, name: str, metrics: Metrics, engine: Engine) -> None:
        super().__init__(name, metrics, engine.longest)
        self.engine, self._session = engine, Session(engine)
        engine.counts_kept = False
        self.dialect, self.spelling = Dialect(engine.renderer), Spelling(engine.renderer)
        self._generated = metrics.generated_tokens.labels(name)
        metrics.pages_used.labels(name).set_function(lambda: engine.cache_use()[0])
        metrics.pages.labels(name).set_function(lambda: engine.cache_use()[1])

    def warm_up(self) -> None:
        """A long pass and short ones, since they take different kernels."""
        prompt = list(range(max(min(self.longest - 3, 72), 1)))
        self.engine.generate([prompt], max_new_tokens=2, ignore_eos=True)

    def add(self, job: Job) -> None:
        # Text is decoded step by step for a whole reply too, so that it equals the streamed one.
        groups = self._session.submit(job.work, streams_text=True)
        sequences = (sequence for group in groups for sequence in group)
        self.jobs[job] = [_Progress(*pair) for pair in enumerate(sequences)]

    def drop(self, job: Job) -> None:
        if unfinished := self.jobs.pop(job, None):
            self._session.cancel(one.sequence for one in unfinished)

    def advance(self, jobs: list[Job]) -> News:
        if len(jobs) == len(self.jobs):
            return self._step(jobs)
        with self._only(jobs):
            # A long prompt takes several steps, and has to be read again after every failure.
            while not (news := self._step(jobs)):
                pass
        return news

    def _step(self, jobs: list[Job]) -> News:
        self._session.step()
        news: News = []
        for job in jobs:
            self._collect(job, news)
        return news

    def _collect(self, job: Job, news: News) -> None:
        has_ended = False
        for one in self.jobs[job]:
            sequence = one.sequence
            completion, tokens = sequence.completion, len(sequence.logprobs)
            if tokens == one.tokens and not completion:
                continue
            if completion and completion.error:
                status = 500 if completion.error.startswith(NOT_FINITE) else 400
                news.append((job, ApiError(status, completion.error)))
                self.drop(job)
                return
            reason = completion.finish_reason if completion else None
            news.append((job, Update(one.choice, sequence.take_text(), sequence, tokens, reason)))
            self._generated.inc(tokens - one.tokens)
            one.tokens = tokens
            has_ended |= bool(completion)
        if has_ended:
            self.jobs[job] = [one for one in self.jobs[job] if not one.sequence.completion]
            if not self.jobs[job]:
                del self.jobs[job]

    @contextmanager
    def _only(self, jobs: list[Job]) -> Iterator[None]:
        """The others keep their tokens, and are computed again as after a preemption."""
        others = [one.sequence for job in self.jobs if job not in jobs for one in self.jobs[job]]
        others = [sequence for sequence in others if not sequence.completion]
        self._session.cancel(others)
        try:
            yield
        finally:
            self._session.resume(others)


class ReadingLane(Lane):
    """Its jobs' inputs share batches. A job's results are arrays, in the order of its inputs."""

    jobs: dict[Job, int]  # how many inputs are done

    def __init__(self, name: str, metrics: Metrics, task: Task) -> None:
        super().__init__(name, metrics, task.reader.longest)
        self.task = task

    def warm_up(self) -> None:
        item = ("a", "b") if isinstance(self.task, Reranker) else "a"
        self.task.run([self.task.encode(item, truncate=True)])

    def add(self, job: Job) -> None:
        self.jobs[job] = 0

    def advance(self, jobs: list[Job]) -> News:
        shares = self._shares(jobs)
        results = self.task.run([item for share in shares.values() for item in share])
        ends = np.cumsum([len(share) for share in shares.values()])
        for job, share in shares.items():
            done = self.jobs.pop(job) + len(share)
            if done < len(job.work):  # to the back, so that a large job holds up no small one
                self.jobs[job] = done
        return list(zip(shares, np.split(results, ends[:-1]), strict=True))

    def _shares(self, jobs: list[Job]) -> dict[Job, list[Encoded]]:
        shares: dict[Job, list[Encoded]] = {}
        tokens = 0
        for job in jobs:
            for item in job.work[self.jobs[job] :]:
                shares.setdefault(job, []).append(item)
                if (tokens := tokens + len(item)) >= TASK_STEP_TOKENS:
                    return shares
        return shares
