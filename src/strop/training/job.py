"""A run from start to end. What can fail quickly comes first, before torch is even imported."""

import json
import time
from pathlib import Path
from typing import Any

from strop.console import say
from strop.data.conversation import read_conversations
from strop.data.dataset import Dataset, encode
from strop.data.rows import read_rows
from strop.options import TrainOptions
from strop.rl.reward_functions import describe, load_reward_functions
from strop.runs.folder import DROPPED, FINAL, Run, RunWriter, check_free
from strop.runs.source import locate


def run_training(options: TrainOptions) -> Run:
    folder = Path(options.output_dir or time.strftime(f"runs/{options.stage}-%Y%m%d-%H%M%S"))
    check_free(folder)
    _mention_unused(options)
    rows = read_conversations(options.dataset, options.stage)
    validation_rows = read_conversations(options.val_dataset, options.stage)
    rewards = load_reward_functions(options.reward_funcs)
    source = locate(options.model, options.trust_remote_code)

    from strop.data.renderer import Renderer
    from strop.model import load_model
    from strop.rl.scoring import Scorer
    from strop.training import sizing
    from strop.training.loop import train
    from strop.training.optimizer import learning_rates
    from strop.training.stages import GrpoStage, SftStage

    scorer = Scorer(rewards, rows + validation_rows)
    renderer = Renderer(source, options)
    if options.tuner_type == "lora" and not renderer.ends_turns_with_eos:
        say(
            "The chat template ends answers with a token that is not this model's EOS. If the "
            "model never learnt that token, LoRA can't teach it to stop: use tuner_type full."
        )
    data = encode(rows, renderer, options)
    validation = encode(validation_rows, renderer, options) if validation_rows else Dataset()
    # Step counts that follow from the data stay out of the config, or they would outlive it.
    as_given = {"max_steps": options.max_steps, "eval_steps": options.eval_steps}
    options = sizing.fit_to_data(options, data)
    rates = learning_rates(options)

    with RunWriter(folder.resolve()) as writer:
        recorded = _portable_inputs(options, source.name, writer) | as_given
        writer.write_config(_config(options, recorded))
        writer.append(DROPPED, data.dropped + validation.dropped)
        model = load_model(source, renderer, options)
        options = sizing.fit_to_model(options, model, data)
        writer.write_config(_config(options, recorded))
        if options.gradient_checkpointing:
            model.decoder.checkpoint_activations()
        stage: SftStage | GrpoStage
        if options.stage == "grpo":
            stage = GrpoStage(model, options, data, validation, scorer)
        else:
            stage = SftStage(model, options, data, validation)
        train(model, stage, rates, options, writer)
    say(f"Saved the model in {folder / FINAL}")
    return Run(writer.path)


def _mention_unused(options: TrainOptions) -> None:
    if unused := sorted(name for name in options.model_fields_set if not options.applies(name)):
        say(f"No effect on {options.stage} with {options.tuner_type} tuning: {', '.join(unused)}")


def _config(options: TrainOptions, recorded: dict[str, Any]) -> dict[str, Any]:
    """The options that apply. `recorded` replaces their values."""
    config = dict(options) | recorded
    return {name: value for name, value in config.items() if options.applies(name)}


def _portable_inputs(options: TrainOptions, model: str, writer: RunWriter) -> dict[str, Any]:
    """The options that name files, in a form that repeats the run from any folder."""
    return {
        "model": model,
        "output_dir": str(writer.path),
        "reward_funcs": [describe(spec) for spec in options.reward_funcs],
        "dataset": _as_files(options.dataset, "dataset", writer),
        "val_dataset": _as_files(options.val_dataset, "val_dataset", writer),
    }


def _as_files(sources: list[str | dict[str, Any]], name: str, writer: RunWriter) -> list[str]:
    """Rows that were given in Python are saved in the run folder."""
    if all(isinstance(source, str) for source in sources):
        return [str(Path(str(source)).resolve()) for source in sources]
    path = writer.path / f"strop-{name}.jsonl"
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row.cells, default=str) + "\n" for row in read_rows(sources))
    return [str(path)]
