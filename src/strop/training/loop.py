import time

from strop.console import say
from strop.errors import StropError
from strop.model import Model
from strop.options import TrainOptions
from strop.runs.folder import (
    COMPLETIONS,
    FINAL,
    METRICS,
    VALIDATION,
    VALIDATION_COMPLETIONS,
    RunWriter,
)
from strop.training.display import Display
from strop.training.optimizer import Optimizer
from strop.training.passes import run_batch
from strop.training.stages import Stage

MOST_SKIPPED_IN_A_ROW = 3


def train(
    model: Model,
    stage: Stage,
    learning_rates: list[float],
    options: TrainOptions,
    writer: RunWriter,
) -> None:
    optimizer = Optimizer(model.weights, options)
    steps, batches, skipped = len(learning_rates), stage.batches(), 0
    writer.update_status(max_steps=steps, path=model.decoder.name)
    trainable = sum(master.numel() for master in optimizer.masters)
    say(
        f"Training {trainable:,} weights for {steps:,} steps, in {options.dtype} "
        f"on {model.device}, on the {model.decoder.name} path. Run folder: {writer.path}"
    )
    with Display(steps, stage.headline) as display:
        _validate(stage, 0, writer, display)
        for step, learning_rate in enumerate(learning_rates, start=1):
            started = time.perf_counter()
            batch = next(batches)
            measured = run_batch(
                model, stage.objective, batch.samples, options.micro_batch_tokens or 1
            )
            grad_norm, applied = optimizer.step(learning_rate, measured["loss"])
            metrics = {
                "step": step,
                "loss": measured["loss"],
                "grad_norm": grad_norm,
                "learning_rate": learning_rate,
                "tokens": sum(len(sample.token_ids) for sample in batch.samples),
                "seconds": time.perf_counter() - started,
                **batch.metrics,
                **measured,
            }
            writer.append(METRICS, [metrics if applied else metrics | {"skipped": True}])
            writer.append(COMPLETIONS, ({"step": step} | record for record in batch.completions))
            writer.update_status(step=step)
            display.show_step(metrics)
            skipped = 0 if applied else skipped + 1
            if skipped:
                _report_skipped(step, skipped, steps)
            if step == steps:  # first, so that a failing validation can't lose the model
                with writer.publishing(FINAL) as draft:
                    model.save(draft)
            if step % (options.eval_steps or steps) == 0 or step == steps:
                _validate(stage, step, writer, display)


def _report_skipped(step: int, in_a_row: int, steps: int) -> None:
    if in_a_row >= min(MOST_SKIPPED_IN_A_ROW, steps):
        raise StropError(
            f"The loss or gradient was not finite for {in_a_row} steps, up to step {step}. "
            "Try a lower learning_rate, or dtype float32."
        )
    say(f"Step {step} was not applied: its loss or gradient is not finite.")


def _validate(stage: Stage, step: int, writer: RunWriter, display: Display) -> None:
    if result := stage.validate():
        writer.append(VALIDATION, [{"step": step} | result.metrics])
        writer.append(VALIDATION_COMPLETIONS, ({"step": step} | r for r in result.completions))
        display.show_validation(step, result)
