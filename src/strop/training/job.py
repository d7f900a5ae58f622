"""A run from start to end. What can fail quickly comes first, before torch is even imported."""

import time
from pathlib import Path

from strop.console import say
from strop.data.dataset import Batches
from strop.data.preparation import Preparation
from strop.options import TrainOptions
from strop.rl.reward_functions import describe, load_reward_functions
from strop.runs.folder import FINAL, PROBLEMS, Run, RunWriter, check_free
from strop.runs.replacing import check_replaceable, move_aside
from strop.runs.source import locate
from strop.training.record import portable_inputs, recorded_config


def run_training(options: TrainOptions) -> Run:
    folder = Path(options.output_dir or time.strftime(f"runs/{options.stage}-%Y%m%d-%H%M%S"))
    _mention_unused(options)
    preparation = Preparation(options)
    rewards = load_reward_functions(options.reward_funcs)
    source = locate(options)
    if options.overwrite_output_dir:
        files = [path for origin in preparation.all_origins for path in origin.paths]
        code = [describe(spec).rpartition(":")[0] for spec in options.reward_funcs]
        others = source.base, source.name, options.chat_template, options.dataset_dir, *code
        check_replaceable(folder, [*files, *map(Path, filter(None, others))])
    else:
        check_free(folder)

    from strop.data.renderer import Renderer

    renderer = Renderer(source, options)
    data = preparation.run(renderer)

    from strop.model import load_model
    from strop.rl.scoring import Scorer
    from strop.training import sizing
    from strop.training.loop import train
    from strop.training.optimizer import learning_rates
    from strop.training.stages import GrpoStage, SftStage

    scorer, batches = Scorer(rewards, data), Batches(data.train, options)
    # Step counts that follow from the data stay out of the config, or they would outlive it.
    as_given = {"max_steps": options.max_steps, "eval_steps": options.eval_steps}
    options = sizing.fit_to_data(options, batches)
    rates = learning_rates(options)

    if options.overwrite_output_dir:
        move_aside(folder)
    with RunWriter(folder.resolve()) as writer:
        recorded = portable_inputs(options, source, preparation, writer) | as_given
        writer.write_config(recorded_config(options, recorded))
        writer.append(PROBLEMS, (problem._asdict() for problem in preparation.problems))
        model = load_model(source, renderer, options, data.added_tokens)
        options = sizing.fit_to_model(options, model, data.train)
        writer.write_config(recorded_config(options, recorded))
        if options.gradient_checkpointing:
            model.decoder.checkpoint_activations()
        stage: SftStage | GrpoStage
        if options.stage == "grpo":
            stage = GrpoStage(model, options, batches, data.validation, scorer)
        else:
            stage = SftStage(model, options, batches, data.validation)
        train(model, stage, rates, options, writer)
    say(f"Saved the model in {folder / FINAL}")
    return Run(writer.path)


def _mention_unused(options: TrainOptions) -> None:
    if unused := sorted(name for name in options.model_fields_set if not options.applies(name)):
        say(f"No effect on {options.stage} with {options.tuner_type} tuning: {', '.join(unused)}")
