"""A run from start to end. What can fail quickly comes first, before torch is even imported."""

import time
from datetime import datetime
from pathlib import Path

from strop.console import say
from strop.data.preparation import Preparation
from strop.options import TrainOptions
from strop.rl.environments import World
from strop.rl.plugins import check_not_importing
from strop.rl.reward_functions import load_reward_functions
from strop.runs.folder import FINAL, Progress, Run, check_free, date_of
from strop.runs.replacing import check_not_running, check_replaceable
from strop.runs.resuming import as_started, is_resumable
from strop.runs.source import locate
from strop.runs.trackers import check_trackers
from strop.training.record import files_read


def run_training(options: TrainOptions) -> Run:
    check_not_importing()
    folder = Path(options.output_dir or time.strftime(f"runs/{options.stage}-%Y%m%d-%H%M%S"))
    _mention_unused(options)
    if resumes := options.resume and is_resumable(folder):
        options = as_started(options, folder)
        if Progress.of(folder).state == "finished":
            say(f"The run has finished already. Its model is in {folder / FINAL}")
            return Run(folder.resolve())
    preparation, source, world = Preparation(options), locate(options), World(options)
    rewards = load_reward_functions(options.reward_funcs, options)
    metrics = load_reward_functions(options.eval_metrics, options)
    check_trackers(options)
    if resumes:
        check_not_running(folder)
    elif options.overwrite_output_dir:
        check_replaceable(folder, files_read(options, source, preparation))
    else:
        check_free(folder)

    from strop.training.assembly import Assembly

    date = date_of(folder) if resumes else datetime.now()
    Assembly(options, source, preparation, world, rewards, metrics, date).run(folder, resumes)
    say(f"Saved the model in {folder / FINAL}")
    return Run(folder.resolve())


def _mention_unused(options: TrainOptions) -> None:
    if unused := sorted(name for name in options.model_fields_set if not options.applies(name)):
        say(f"No effect on {options.stage} with {options.tuner_type} tuning: {', '.join(unused)}")
