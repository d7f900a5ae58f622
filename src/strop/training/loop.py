"""The one loop of all stages."""

import shlex
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from strop.console import say
from strop.errors import StropError
from strop.ranks import agreed, is_agreed
from strop.runs.checkpoints import (
    checkpoint_name,
    last_good_step,
    prune,
    read_facts,
    saved_steps,
    set_aside_after,
)
from strop.runs.folder import COMPLETIONS, FINAL, METRICS, VALIDATION, VALIDATION_COMPLETIONS
from strop.runs.trackers import Trackers
from strop.runs.writer import NullWriter, RunWriter
from strop.training.checkpoints import restore_weights, write_checkpoint
from strop.training.display import Display
from strop.training.interrupts import Interrupts
from strop.training.optimizer import Optimizer
from strop.training.passes import run_batch
from strop.training.stages import BaseStage, Batch, State
from strop.training.validation import Best, Validation

MOST_SKIPPED_IN_A_ROW = 3
SECONDS_BETWEEN_CHECKPOINTS = 600


class Loop:
    def __init__(
        self,
        stage: BaseStage,
        validation: Validation | None,
        rates: list[float],
        writer: RunWriter,
        fingerprints: dict[str, Any],
    ) -> None:
        """`fingerprints` are those of the inputs, which a resumed run must share."""
        self.fingerprints, self.interrupts = fingerprints, Interrupts(stage.model.ranks)
        self.stage, self.validation, self.rates, self.writer = stage, validation, rates, writer
        self.model, self.options, self.ranks = stage.model, stage.options, stage.model.ranks
        self.optimizer = Optimizer(self.model.weights, self.options)
        self.step, self.validated, self.skipped, self.best = 0, -1, 0, Best()
        self.display = Display(len(rates), stage.headline, self.ranks.is_first)
        self._saved_at, self._saved_step = time.monotonic(), 0
        # The last moment that a checkpoint can be made of. None while the weights are changing.
        self._settled: tuple[dict[str, Any], State] | None = None

    def resume(self) -> None:
        """From the last whole checkpoint, or from the start if there is none."""
        needs_best = self.options.load_best_model_at_end
        if not (step := self.ranks.first(partial(last_good_step, self.writer.path, needs_best))):
            self.writer.cut_logs({})
            return
        folder = self.writer.path / checkpoint_name(step)
        facts = read_facts(folder)
        for name, fingerprint in self.fingerprints.items():
            if facts["fingerprints"][name] != fingerprint:
                raise StropError(
                    f"The {name} are not those that the run started with. Give those, or choose "
                    "another output_dir."
                )
        parts = restore_weights(folder, self.model)
        self.optimizer.restore(parts["optimizer"])
        self.stage.restore(facts["stage"], {n: t.numpy().copy() for n, t in parts["stage"].items()})
        self.step, self.validated, self.skipped = (
            facts["step"],
            facts["validated"],
            facts["skipped"],
        )
        self.best, self._saved_step = Best(**facts["best"]), self.step
        self.model.weights.version.updates = facts["updates"]
        if not isinstance(self.writer, NullWriter):
            set_aside_after(self.writer.path, step)
        self.writer.cut_logs(facts["logs"])
        say(f"Resuming after step {self.step:,}.")

    def run(self, trackers: Trackers) -> None:
        self.trackers = trackers
        self.writer.update_status(step=self.step, max_steps=len(self.rates))
        self.display.recall(self.writer.path)
        with self.interrupts, self.display:
            try:
                self._settle()
                self._close_step()
                while not self._is_over():
                    self.interrupts.check()
                    self._take_step()
                    self._close_step()
            except BaseException as error:
                # The first error is the one to report.
                with suppress(OSError, StropError):
                    if not self._has_diverged and (is_agreed(error) or not self.model.shards):
                        self._save_checkpoint()
                with suppress(OSError):
                    self._say_how_to_resume()
                with suppress(StropError):
                    if is_agreed(error):  # torchrun would end the first rank in its save
                        self.ranks.gather(None)
                raise
            if self.options.load_best_model_at_end and self.best.step:
                self.ranks.gather(None)  # the first rank may still be writing that checkpoint
                say(f"The final model is that of step {self.best.step:,}, which scored best.")
                restore_weights(self.writer.path / checkpoint_name(self.best.step), self.model)
                self.writer.update_status(best_step=self.best.step)
            if self.options.load_best_model_at_end or self.step < len(self.rates):
                self._save_final()

    def _take_step(self) -> None:
        started, rate = time.perf_counter(), self.rates[self.step]
        self._tell_rewards()
        batch = self.stage.next_batch()
        measured = self._gradient_of(batch)
        self._settled = None
        grad_norm, applied = self.optimizer.step(rate, measured["loss"])
        self.step += 1
        metrics = {
            "step": self.step,
            "loss": measured["loss"],
            "grad_norm": grad_norm,
            "learning_rate": rate,
            "tokens": batch.tokens,
            "seconds": time.perf_counter() - started,
            **batch.metrics,
            **measured,
        }
        self.writer.append(METRICS, [metrics if applied else metrics | {"skipped": True}])
        self.writer.append(COMPLETIONS, ({"step": self.step} | r for r in batch.completions))
        self.writer.update_status(step=self.step)
        self.skipped = 0 if applied else self.skipped + 1
        self._settle()
        self.trackers.log(self.step, metrics, held_out=False)
        self.display.show_step(metrics)
        if self._has_diverged:
            message = (
                f"The loss or gradient was not finite for {self.skipped} steps, up to step "
                f"{self.step}. Start a new run with a lower learning_rate, or dtype float32."
            )
            raise agreed(StropError(message))
        if self.skipped:
            say(f"Step {self.step} was not applied: its loss or gradient is not finite.")

    def _gradient_of(self, batch: Batch) -> dict[str, float]:
        """In float16, a pass that overflows is made again at a lower scale, so no batch is lost."""
        while True:
            with self.model.noise(self.options.seed << 32 | self.step):
                scale, budget = self.optimizer.loss_scale, self.stage.budget
                measured = run_batch(
                    self.model, batch.objective, batch.samples, budget, scale
                ).values()
            if not self.optimizer.backs_off(measured["loss"]):
                return measured

    def _close_step(self) -> None:
        """What follows a step. After a resume, it does what had not been done."""
        options, is_last = self.options, self.step == len(self.rates)
        if is_last and not options.load_best_model_at_end:
            self._save_final()  # first, so that a failing validation can't lose the model
        is_due = is_last or self.step % (options.eval_steps or 1) == 0
        if self.validation and is_due and self.validated < self.step:
            self._validate(self.validation)
        if options.save_steps:
            is_due = self.step % options.save_steps == 0
        else:
            seconds = self.ranks.gather(time.monotonic() - self._saved_at)[0]
            is_due = seconds > SECONDS_BETWEEN_CHECKPOINTS and not is_last
        if is_due or (options.load_best_model_at_end and self.best.step == self.step):
            self._save_checkpoint()

    def _validate(self, validation: Validation) -> None:
        self._tell_rewards()
        with self.interrupts.at_once():  # it changes nothing, and is made again after a resume
            report = validation.run()
        self.best.consider(self.step, report.metrics, self.options)
        self.writer.append(VALIDATION, [{"step": self.step} | report.metrics])
        self.writer.append(
            VALIDATION_COMPLETIONS, ({"step": self.step} | r for r in report.completions)
        )
        self.validated = self.step
        self._settle()
        self.trackers.log(self.step, report.metrics, held_out=True)
        self.display.show_validation(self.step, report, is_last=self._is_over())

    @property
    def _has_diverged(self) -> bool:
        return self.skipped >= min(MOST_SKIPPED_IN_A_ROW, len(self.rates))

    def _is_over(self) -> bool:
        patience = self.options.early_stopping_patience
        return self.step == len(self.rates) or bool(
            patience and self.best.validations_since >= patience
        )

    def _tell_rewards(self) -> None:
        for collect in (self.stage.collect, self.validation and self.validation.extra):
            if collect:
                state = collect.scorer.trainer_state
                state.global_step, state.max_steps = self.step, len(self.rates)

    def _settle(self) -> None:
        facts = {
            "step": self.step,
            "updates": self.model.weights.version.updates,
            "validated": self.validated,
            "skipped": self.skipped,
            "best": asdict(self.best),
            "logs": self.writer.log_sizes(),
            "fingerprints": self.fingerprints,
        }
        self._settled = facts, self.stage.state()

    def _save_checkpoint(self) -> None:
        if not self._can_save() or not self._settled:
            return
        options = self.options
        with self.writer.publishing(checkpoint_name(self.step)) as draft:
            write_checkpoint(draft, self.model, self.optimizer, *self._settled)
        self._saved_at, self._saved_step = time.monotonic(), self.step
        limit = options.save_total_limit or (not options.save_steps)
        # Weights that give no finite loss must not push out a checkpoint whose weights may.
        if self.ranks.is_first and limit and not self.skipped:
            prune(
                self.writer.path, limit, self.best.step if options.load_best_model_at_end else None
            )

    def _can_save(self) -> bool:
        """A whole model is the first rank's to save. A sharded one needs all, at the same step."""
        is_ready = self.step > self._saved_step and not self.model.weights.is_displaced
        step = self.step if is_ready and self._settled else None
        if self.model.shards:
            return set(self.ranks.gather(step)) == {step} != {None}
        return step is not None and self.ranks.is_first

    def _say_how_to_resume(self) -> None:
        steps = saved_steps(self.writer.path)
        if self._has_diverged:  # a resumed run would do the same
            if sound := [step for step in steps if step < self.step - self.skipped]:
                folder = self.writer.path / checkpoint_name(sound[-1])
                say(f"The last checkpoint from before that is {folder}, which --model takes.")
        elif steps:
            command = f"strop train --resume --output_dir {shlex.quote(str(self.writer.path))}"
            if self.ranks.size != self.options.nproc:
                command = f"start the ranks as before, with -m {command}"
            say(f"Step {steps[-1]:,} is saved. To go on: {command}")

    def _save_final(self) -> None:
        with self.writer.publishing(FINAL) as draft:
            self.model.save(draft)
