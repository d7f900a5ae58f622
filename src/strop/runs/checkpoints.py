"""Where a run's checkpoints are. Each is a model folder, with the trainer's state beside it."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from strop.console import say
from strop.errors import StropError
from strop.runs.damage import damage_in
from strop.runs.folder import CHECKPOINTS, check_format
from strop.runs.replacing import rename_as

FACTS, TENSORS = "trainer.json", "trainer.safetensors"


def checkpoint_name(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step}"


def shard_name(rank: int) -> str:
    return f"trainer-{rank}.safetensors"


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in (run / CHECKPOINTS).glob("*"))
    return sorted(int(name[1]) for name in names if name)


def read_facts(folder: Path) -> dict[str, Any]:
    facts = json.loads((folder / FACTS).read_bytes())
    check_format(facts, folder)
    return facts


def tensor_files(folder: Path) -> list[Path]:
    shards = map(shard_name, range(read_facts(folder).get("shards", 0)))
    return [folder / name for name in (TENSORS, *shards)]


def last_good_step(run: Path, needs_best: bool) -> int:
    """Of the checkpoints that a run can go on from. It is 0 if none was saved."""
    steps = saved_steps(run)
    for step in reversed(steps):
        folder = run / checkpoint_name(step)
        damage = _damage(folder)
        if not damage and needs_best:
            best = run / checkpoint_name(read_facts(folder)["best"]["step"] or step)
            damage = _damage(best) if best.exists() else None
        if not damage:
            return step
        say(f"Can't resume after step {step:,}. {damage}")
    if steps:
        raise StropError(
            f"No checkpoint in {run / CHECKPOINTS} is whole. Restore one from a copy, or move "
            "that folder away and resume, which starts again from the first step."
        )
    return 0


def _damage(folder: Path) -> str | None:
    found = damage_in([folder / FACTS]) or damage_in(tensor_files(folder))
    return found and f"The checkpoint {folder} is damaged: {found}."


def set_aside_after(run: Path, step: int) -> None:
    """As the newest, they would outlast the good ones when checkpoints are pruned."""
    for later in (number for number in saved_steps(run) if number > step):
        folder = run / checkpoint_name(later)
        say(f"Moved {folder.name} to {rename_as(folder, 'damaged')}")


def prune(run: Path, limit: int, best: int | None) -> None:
    for step in saved_steps(run)[:-limit]:
        if step != best:
            folder = run / checkpoint_name(step)
            # First out of sight, so that half of it is never seen.
            doomed = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(folder.rename(doomed))
