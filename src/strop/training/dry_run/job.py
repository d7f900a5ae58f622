"""A dry run from start to end: one process on this machine, whatever the run would use."""

import os
from pathlib import Path

from strop.console import say
from strop.errors import StropError
from strop.model.hardware import choose_device
from strop.options import TrainOptions
from strop.ranks import ALONE, Ranks
from strop.ranks.joining import take_gpu
from strop.runs.writer import NullWriter
from strop.training import sizing
from strop.training.assembly import Assembly
from strop.training.dry_run.estimate import NO_SIGNAL, Estimate
from strop.training.dry_run.gauge import Gauge
from strop.training.dry_run.rehearsal import Rehearsal
from strop.training.failures import explained
from strop.training.sampling import samples_elsewhere, with_own_engine


class _UnstartedRanks(Ranks):
    """They would all find what this process finds."""

    def gather[T](self, value: T) -> list[T]:
        return [value] * self.size


def estimate_run(assembly: Assembly, folder: Path, resumes: bool) -> Estimate:
    _check_writable(folder)
    options, count = assembly.options, assembly.options.nproc
    local = 1 if options.ray_address else count
    if local > 1:
        take_gpu(0, local, options.device)
    options = sizing.fit_to_ranks(options, assembly.source, _UnstartedRanks(0, count, 0, local))
    device, is_elsewhere = choose_device(options.device), samples_elsewhere(options)
    assembly.options = with_own_engine(options) if is_elsewhere else options
    say("Dry run: trying a little of the work. Nothing is saved.")
    with Gauge(device) as gauge, explained(ALONE), assembly.loaded(NullWriter(folder)) as loop:
        if resumes:
            loop.resume()
        found = Rehearsal(loop, count)
        peak = found.run(gauge, samples_here=not is_elsewhere)

    sharers = 1 if device.type == "cuda" else local  # of the memory and the cores
    peak, left = round(peak * sharers), 1 - loop.step / found.steps
    notes = found.notes + _assumptions(options, sharers)
    if loop.step:
        notes.append(f"The time is that of the steps after step {loop.step:,}.")
    if found.has_signal is False:
        notes.insert(0, NO_SIGNAL)
    if peak > gauge.available:
        notes.insert(0, _TOO_LARGE.format(peak / 1e9, gauge.available / 1e9))
    return Estimate(
        rows=len(found.data),
        tokens=round(found.tokens),
        steps=found.steps,
        peak_bytes=peak,
        available_bytes=gauge.available,
        seconds=float(found.seconds * sharers * left),
        device=str(device),
        dtype=loop.options.dtype,
        groups=found.records,
        has_signal=found.has_signal,
        notes=notes,
    )


_TOO_LARGE = (
    "The run may not fit: it needs about {:.1f} GB, and {:.1f} GB are free. Lower "
    "micro_batch_tokens or kv_cache_tokens, or set gradient_checkpointing."
)


def _assumptions(options: TrainOptions, sharers: int) -> list[str]:
    notes = []
    if options.nproc > 1:
        whose = "of all, which share this machine's cores" if sharers > 1 else "of each"
        notes.append(
            f"One process was measured. The figures assume {options.nproc} ranks that divide the "
            f"work evenly, with no time to communicate. The memory is that {whose}."
        )
        if options.fsdp:
            notes.append("The model was not sharded here. Under fsdp, a rank needs less memory.")
    if options.ray_address:
        notes.append("Ray was not contacted. The figures assume devices like this machine's.")
    if samples_elsewhere(options):
        other = "The rollout server" if options.vllm_mode == "server" else "vLLM"
        notes.append(
            f"{other} was left alone, and is unchecked. The groups and the time to sample are "
            "those of Strop's own engine here, and the memory is the trainer's alone."
        )
    return notes


def _check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        cause = "can't be written" if nearest.is_dir() else "is not a folder"
        raise StropError(f"Can't use {folder} as the run folder: {nearest} {cause}.")
