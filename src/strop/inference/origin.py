"""What a model's own run settles: where results go, and what it is evaluated on and against."""

from pathlib import Path
from typing import Any

from strop.console import say
from strop.data.preparation import Preparation
from strop.data.renderer import Renderer
from strop.errors import StropError, located
from strop.inference.tasks import task_of
from strop.options import TrainOptions, parse_options
from strop.options.inference import EvalOptions, JobOptions
from strop.options.rewards import RewardOptions
from strop.runs.folder import CONFIG, Run, check_config, date_of
from strop.runs.resuming import with_rows_moved
from strop.runs.source import locate, run_folder, starting_model

RESULTS = "results"
_HELD_OUT = ("dataset", "val_dataset", "dataset_dir", "columns", "max_samples")


def results_folder(options: JobOptions) -> Path:
    return (run_folder(options.adapter or options.model) or Path()) / RESULTS


def training_of(options: JobOptions) -> TrainOptions | None:
    if not (folder := run_folder(options.adapter or options.model)):
        return None
    check_config(folder)
    with located(str(folder / CONFIG)):
        # Only the caller can allow code to run: the folder may be someone else's.
        trust = {"trust_remote_code": options.trust_remote_code}
        training = parse_options(TrainOptions, trust, folder / CONFIG)
    return with_rows_moved(training, Path(training.output_dir or folder), folder)


def with_held_out_rows(
    options: EvalOptions, training: TrainOptions | None
) -> tuple[EvalOptions, set[int] | None, int]:
    """Also the rows' numbers, if the run took them from its `dataset`, and its seed for `#N`."""
    if not training or not (training.val_dataset or training.val_size):
        raise StropError("Give a dataset. Only a run with val_size or val_dataset brings its own.")
    say("Evaluating on the run's held-out rows.")
    values = {name: getattr(training, name) for name in _HELD_OUT}
    if training.stage == "pt":  # documents are split there, which changes their loss
        values["max_length"] = training.max_length
    if training.val_dataset:
        return _with_defaults(options, values | {"dataset": []}), None, training.seed
    if changed := options.model_fields_set & {"dataset_dir", "columns", "max_samples"}:
        raise StropError(f"{changed.pop()} needs a dataset: the run's rows are read as it did.")
    if training.tools:
        raise StropError("Give a dataset. The run's rows were prompted with its tools.")
    folder = Path(str(run_folder(options.adapter or options.model)))
    renderer = Renderer(locate(training), training, date_of(folder))
    data = Preparation(training).run(renderer, None, bool(training.eval_metrics))
    trained_on = Run(folder).status.get("data")
    if trained_on not in (None, data.train.fingerprint):
        raise StropError(
            "The run's dataset has changed, so the rows that it held out are not known. "
            "Give a dataset."
        )
    return _with_defaults(options, values), {e.row for e in data.validation}, training.seed


def with_own_rewards(options: EvalOptions, training: TrainOptions) -> EvalOptions:
    if training.tools or training.environment:
        raise StropError(
            "The run was rewarded for episodes with tools or an environment, and eval scores "
            "single responses. Give a metric. The run's validation.jsonl has its own rewards."
        )
    if not (training.reward_funcs or training.reward_model or training.eval_metrics):
        return options
    specs = map(str, training.reward_funcs + training.eval_metrics)
    if (
        code := [s for s in specs if ":" in s or s == "code_tests"]
    ) and not training.trust_remote_code:
        raise StropError(
            f"The run's rewards run code: {', '.join(code)}. Give those that you want as "
            "reward_funcs, or allow all with trust_remote_code."
        )
    values = {name: getattr(training, name) for name in RewardOptions.model_fields}
    values |= {"reward_model": training.reward_model, "metric": training.eval_metrics}
    values |= {"max_new_tokens": training.max_completion_length, "stop": training.stop}
    return _with_defaults(options, values)


def base_of(options: EvalOptions, training: TrainOptions | None) -> EvalOptions | None:
    """It is prompted as the tuned model is, so that only the weights differ."""
    source, chosen = locate(options), options.base_model
    if chosen and chosen.lower() == "none":
        return None
    values: dict[str, Any] = {"model": chosen, "adapter": None}
    if not chosen:
        if not (start := starting_model(source)):
            return None
        values = {"model": start.base, "adapter": start.adapter}
        values["chat_template"] = options.chat_template or (training and training.chat_template)
    saved = source.settings()
    values["system"] = saved.get("system") if options.system is None else options.system
    variables = saved.get("chat_template_kwargs", {}) | (options.chat_template_kwargs or {})
    base = options.model_copy(update=values | {"chat_template_kwargs": variables or None})
    task = task_of(base.model_copy(update={"task_type": "auto"}))
    if task == task_of(options):
        return base
    if chosen:
        raise StropError(f"base_model is of task_type {task}, and the model of {task_of(options)}.")
    return None  # such as a classifier's base, which has no head


def _with_defaults(options: EvalOptions, values: dict[str, Any]) -> EvalOptions:
    given = {name for name in options.model_fields_set if getattr(options, name) not in (None, [])}
    return options.model_copy(update={n: v for n, v in values.items() if n not in given})
