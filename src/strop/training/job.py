"""A run from start to end. What can fail quickly comes first, before torch is even imported."""

import math
import os
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial
from itertools import chain, count, filterfalse
from pathlib import Path
from typing import TYPE_CHECKING

from strop.console import say
from strop.data.preparation import Preparation
from strop.errors import Stopped, StropError
from strop.garbage import collector_paused
from strop.options import TrainOptions
from strop.options.scaling import launched_size
from strop.ranks import ALONE, Ranks
from strop.rl.environments import World
from strop.rl.plugins import check_not_importing
from strop.rl.reward_functions import load_reward_functions
from strop.runs.folder import FINAL, Progress, Run, check_free, date_of
from strop.runs.locking import TakenError
from strop.runs.replacing import check_not_running, check_replaceable
from strop.runs.resuming import as_started, has_finished, is_resumable
from strop.runs.source import Source, locate
from strop.runs.trackers import check_trackers
from strop.runs.writer import RunWriter, record_failure
from strop.training.dry_run.estimate import Estimate
from strop.training.record import files_read

if TYPE_CHECKING:
    from strop.training.assembly import Assembly


def run_training(options: TrainOptions) -> Run | Estimate:
    check_not_importing()
    if options.dry_run:
        return _dry_run(options)
    if launched_size() < 2:
        return run_rank(options, ALONE, may_start_ranks=not launched_size())
    from strop.ranks.joining import Seat, joined

    with joined(Seat.from_launcher(), options.device, options.ddp_timeout) as ranks:
        return run_rank(options, ranks)


def run_rank(given: TrainOptions, ranks: Ranks, may_start_ranks: bool = False) -> Run:
    folder, options, resumes = _resolve(given, ranks)
    if resumes and ranks.first(partial(has_finished, folder)):
        say(f"The run has finished already. Its model is in {folder / FINAL}")
        return Run(folder.resolve())
    assemble = _check_inputs(folder, options, resumes, ranks)
    if may_start_ranks and (options.nproc > 1 or options.ray_address):
        return _start_ranks(given.model_copy(update={"output_dir": str(folder)}), options)
    _mention_unused(given)
    assemble().run(folder, resumes)
    say(f"Saved the model in {folder / FINAL}")
    return Run(folder.resolve())


def _dry_run(given: TrainOptions) -> Estimate:
    if launched_size() > 1:
        raise StropError("A dry run is one process. Start it without a launcher, and give nproc.")
    folder, options, resumes = _resolve(given, ALONE)
    if resumes and has_finished(folder):
        raise StropError(f"The run in {folder} has finished, so there is nothing to estimate.")
    assemble = _check_inputs(folder, options, resumes, ALONE)
    if options.nproc > 1 or options.ray_address:
        _check_rereadable(options)
    _mention_unused(given)
    assembly = assemble()
    from strop.training.dry_run.job import estimate_run

    return estimate_run(assembly, folder, resumes)


def _resolve(given: TrainOptions, ranks: Ranks) -> tuple[Path, TrainOptions, bool]:
    """The run's folder, its options, and whether it resumes."""
    # Absolute, since a reward may change the working directory.
    folder = Path(given.output_dir or ranks.first(partial(_unused_name, given.stage))).absolute()
    resumes = given.resume and ranks.first(partial(is_resumable, folder))
    return folder, as_started(given, folder) if resumes else given, resumes


def _unused_name(stage: str) -> str:
    name = time.strftime(f"runs/{stage}-%Y%m%d-%H%M%S")
    return next(filterfalse(os.path.lexists, chain([name], (f"{name}-{n}" for n in count(2)))))


def _check_inputs(
    folder: Path, options: TrainOptions, resumes: bool, ranks: Ranks
) -> Callable[[], "Assembly"]:
    """Returns the slow part, which reads the rows."""
    preparation, source, world = Preparation(options), locate(options), World(options)
    rewards = load_reward_functions(options.reward_funcs, options)
    metrics = load_reward_functions(options.eval_metrics, options)
    check_trackers(options)
    ranks.first(partial(_check_folder, folder, resumes, options, source, preparation))

    def assemble() -> "Assembly":
        with collector_paused():
            from strop.training.assembly import Assembly

        date = ranks.first(lambda: date_of(folder) if resumes else datetime.now())
        return Assembly(options, source, preparation, world, rewards, metrics, date, ranks)

    return assemble


def _check_rereadable(options: TrainOptions) -> None:
    from strop.ranks.spawning import check_rereadable

    check_rereadable([*options.dataset, *options.val_dataset])


def _start_ranks(given: TrainOptions, options: TrainOptions) -> Run:
    from strop.ranks.ray_launch import run_on_ray
    from strop.ranks.spawning import run_on_ranks

    _check_rereadable(options)
    folder = Path(given.output_dir or "")
    # Not the time now, since another machine's clock may be behind.
    since = math.nextafter(Progress.of(folder).started, math.inf)
    try:
        if options.ray_address:
            return run_on_ray(partial(_ray_rank, given, since), options, options.device, folder)
        return run_on_ranks(
            partial(run_rank, given), options.nproc, options.device, options.ddp_timeout
        )
    except TakenError:
        raise
    except StropError as error:  # the first rank may not know the cause, or be dead itself
        record_failure(folder, str(error), since)
        raise
    except Stopped:  # before the loop, or between two of Ray's attempts, no rank records it
        if (job := Progress.of(folder)).started >= since and job.state == "running":
            status = Run(folder).status | {"state": "stopped"}
            RunWriter(folder, resumes=True).update_status(**status)
        raise


def _ray_rank(given: TrainOptions, since: float, ranks: Ranks, is_restart: bool) -> Run:
    """A restart resumes only what this job has begun, and not a run that it was to replace."""
    folder = Path(given.output_dir or "")
    if is_restart and ranks.first(lambda: Progress.of(folder).started >= since):
        # The status may name a process of another machine as running.
        ranks.first(partial(record_failure, folder, "A worker was lost.", since))
        given = given.model_copy(update={"resume": True})
    return run_rank(given, ranks)


def _check_folder(
    folder: Path, resumes: bool, options: TrainOptions, source: Source, preparation: Preparation
) -> None:
    if resumes:
        check_not_running(folder)
    elif options.overwrite_output_dir:
        check_replaceable(folder, files_read(options, source, preparation))
    else:
        check_free(folder)


def _mention_unused(options: TrainOptions) -> None:
    if unused := sorted(name for name in options.model_fields_set if not options.applies(name)):
        setting = f"{options.stage} with {options.tuner_type} tuning"
        engine = " and this engine" * options.samples_answers
        say(f"No effect on {setting}{engine}: {', '.join(unused)}")
