"""Scales the trials up to the whole run, as one of its ranks sees it."""

import math
import time
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from statistics import fmean
from typing import Any

import numpy as np

from strop.data.dataset import Batches, Example
from strop.engine import BuiltinEngine
from strop.kernels.layouts import PAGE
from strop.rl.rollouts import Rollout
from strop.training import sizing
from strop.training.dry_run.gauge import Gauge
from strop.training.dry_run.sampling import SamplingTrial, at_full_length
from strop.training.dry_run.training import TrainingTrial, computed_tokens
from strop.training.loop import Loop
from strop.training.stages import OfflineStage, PolicyStage
from strop.training.stages.policy import sampling_of
from strop.training.validation import Best, Validation

COMPLETIONS, HELD_OUT_ROWS = 32, 4  # that are tried
MICRO_BATCHES_READ = 4  # of the default size. Long prompts or rows make those fewer.
LONGEST_COMPLETION = {"cpu": 384, "mps": 384, "cuda": 2048}


class Rehearsal:
    def __init__(self, loop: Loop, ranks: int) -> None:
        """So many `ranks` share each step."""
        self.loop, self.stage, self.model, self.ranks = loop, loop.stage, loop.model, ranks
        self.options, self.data, self.steps = loop.options, loop.stage.batches.data, len(loop.rates)
        self.notes: list[str] = []
        self.records: list[dict[str, Any]] = []
        self.has_signal: bool | None = None
        self.seconds = self._cached_tokens = 0.0
        self._sampling: SamplingTrial | None = None
        self._repeats = self.options.num_iterations if self.options.samples_answers else 1
        self._rows, self.tokens = _rows_and_tokens(self.stage.batches, self.steps, self._repeats)
        self._first = self.stage.batches[0]
        self._most_read = MICRO_BATCHES_READ * sizing.micro_batch_tokens(self.model.device)
        length = max(LONGEST_COMPLETION[self.model.device.type], self.options.min_new_tokens)
        self._length = min(length, self.options.max_completion_length)
        self.stage.options = self.options.model_copy(update={"max_completion_length": self._length})

    def run(self, gauge: Gauge, samples_here: bool) -> float:
        """Returns the peak in bytes. Unless the run `samples_here`, the engine only stands in."""
        training, usual, heaviest = TrainingTrial(self.loop), self._first, self._longest_rows()
        computed = self.tokens * self._unshared(usual)
        if isinstance(self.stage, PolicyStage):
            usual, heaviest, computed = self._sample(self.stage, heaviest)
        if self.loop.validation:
            self._validate(self.loop.validation)
        before_training = gauge.held()
        if not samples_here:
            gauge.restart()
        training.run_heaviest(heaviest)
        pace = training.pace(usual)
        # A reference reads a pair once in a run, and a completion once however often it is used.
        uses = self._rows / len(self.data) if self.options.stage == "dpo" else self._repeats
        per_token = pace.training + pace.preparing / max(uses, 1)
        self.seconds += computed * per_token / self.ranks + self.steps * pace.updating

        peak = gauge.peak() + training.unmeasured
        if not (self._sampling and samples_here):
            return peak
        if not isinstance(self._sampling.engine, BuiltinEngine):
            self.notes.append("The engine's memory is that of the few prompts that were tried.")
        cache = self._sampling.lazy_cache_bytes(self._cached_tokens)
        # What training frees stays with the process, so a later cache comes on top of it.
        if self.steps > 1 or self.loop.validation or self.options.sleep_level == 0:
            return peak + cache
        return max(peak, before_training + cache)

    def _longest_rows(self) -> list[Example]:
        """A step's worth. Under their own entries, the timed pass would find references known."""
        order = np.argsort(-self.data.facts["tokens"], kind="stable")
        rows = (self.data[index] for index in order[: math.ceil(len(self._first) / self.ranks)])
        return [replace(example, entry=-1 - example.entry) for example in rows]

    def _sample(
        self, stage: PolicyStage, longest: list[Example]
    ) -> tuple[list[Example], list[Example], float]:
        """Usual and heaviest examples with completions, and the tokens that the run computes."""
        assert stage.collect
        options, size = self.options, self.options.num_generations or 1
        prompts = len(self._first) * options.steps_per_generation / self.ranks
        self._sampling = SamplingTrial(stage.collect.sampler, math.ceil(prompts * size))
        self._sampling.check_fits(longest[0], sampling_of(options))
        examples = self._first_prompts(size)
        started = time.perf_counter()
        rollouts = stage.preview(examples)
        seconds = time.perf_counter() - started
        self.records, self.has_signal = rollouts.records, stage.has_signal(rollouts.groups)

        pairs = [(e, r) for e, group in zip(examples, rollouts.groups, strict=True) for r in group]
        drawn = [len(r.sample.token_ids) - len(e.samples[0].token_ids) for e, r in pairs]
        lengths = self._uncut_lengths(drawn, [rollout for _, rollout in pairs])
        mean, generations = fmean(lengths), math.ceil(self.steps / stage.steps_each)
        growth = self._sampling.growth(len(pairs), prompts * size, mean / max(lengths))
        self.seconds += generations * seconds * growth * mean / fmean(drawn)
        room = max(options.max_completion_length, *lengths), self.model.renderer.context_length
        heaviest = [at_full_length(e, *room, seed) for e in longest for seed in range(size)]
        usual = [replace(e, samples=[r.sample]) for e, r in pairs]
        return usual, heaviest, self._count_completions(mean, prompts, size)

    def _first_prompts(self, size: int) -> list[Example]:
        """As many as a trial has time for, with `size` completions each."""
        count = min(math.ceil(COMPLETIONS / size), len(self.data))
        examples = list(islice(chain.from_iterable(self.stage.batches), count))
        while len(examples) > 2 and computed_tokens(self.model, examples) > self._most_read:
            examples.pop()
        return examples

    def _uncut_lengths(self, drawn: list[int], rollouts: list[Rollout]) -> list[int]:
        """A completion that reached the trial's limit is taken to reach the run's."""
        missing = self.options.max_completion_length - self._length
        context = self.model.renderer.context_length
        lengths = [
            n + min(missing, context - len(r.sample.token_ids)) * r.is_cut_off
            for n, r in zip(drawn, rollouts, strict=True)
        ]
        if lengths != drawn:
            self.notes.append(
                f"Completions were cut at {self._length:,} tokens here, which may lower their "
                "rewards. The figures assume that those would reach max_completion_length."
            )
        return lengths

    def _count_completions(self, mean: float, prompts: float, size: int) -> float:
        """Adds them to the run's tokens and its cache. Returns the tokens that it computes."""
        prompt_tokens = self.tokens / self._rows * self._unshared(self._first)
        self._cached_tokens = prompts * (prompt_tokens + size * (mean + PAGE))
        computed = self._rows * (prompt_tokens + size * mean)
        if not self.model.decoder.uses_attend:
            computed += self.tokens * (size - 1)
        self.tokens = size * (self.tokens + self._rows * mean)
        self.notes.append(
            f"Tokens and time assume that completions keep their mean length of {mean:,.0f} "
            "tokens, and that none is skipped or drawn again for lack of signal."
        )
        return computed

    def _validate(self, validation: Validation) -> None:
        facts = validation.data.facts
        of_each_dataset = np.unique(facts["origin"], return_index=True)[1]
        first = np.flatnonzero(facts["tokens"][:HELD_OUT_ROWS].cumsum() <= self._most_read)
        tried = facts[np.union1d(of_each_dataset, first)]
        few = replace(validation, data=replace(validation.data, facts=tried))
        rows, collect = len(facts) / self.ranks, self.stage.collect or validation.extra
        if collect:
            self._sampling = self._sampling or SamplingTrial(collect.sampler, math.ceil(rows))
        started = time.perf_counter()
        Best().consider(0, few.run().metrics, self.options)
        answering, scoring = time.perf_counter() - started, 0.0
        if isinstance(self.stage, OfflineStage):  # once more, now warm and without the answers
            started = time.perf_counter()
            replace(few, extra=None).run()
            scoring = time.perf_counter() - started
        tokens = facts["tokens"].sum() / self.ranks
        seconds = scoring * tokens / tried["tokens"].sum()
        if self._sampling:
            seconds += max(answering - scoring, 0) * self._sampling.growth(len(tried), rows)
            written = rows * self.options.max_completion_length
            cached = tokens * self._unshared(list(few.data)) + written
            self._cached_tokens = max(self._cached_tokens, cached)
        self.seconds += seconds * (1 + math.ceil(self.steps / (self.options.eval_steps or 1)))

    def _unshared(self, examples: list[Example]) -> float:
        tokens = sum(len(sample.token_ids) for example in examples for sample in example.samples)
        return computed_tokens(self.model, examples) / tokens


def _rows_and_tokens(batches: Batches, steps: int, repeats: int) -> tuple[float, float]:
    """Over all steps, if each batch is used `repeats` times."""
    count, lengths = math.ceil(steps / repeats), batches.data.facts["tokens"]
    epochs, further = divmod(count, batches.per_epoch)
    of_lengths: Any = copy(batches)  # the same order, without reading a row
    of_lengths.data = lengths
    rest = [length for number in range(count - further, count) for length in of_lengths[number]]
    rows, tokens = epochs * len(lengths) + len(rest), epochs * lengths.sum() + np.sum(rest)
    return rows * steps / count, float(tokens) * steps / count
