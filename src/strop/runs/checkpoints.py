"""Where a run's checkpoints are. Each is a model folder, with the trainer's state beside it."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from strop.errors import StropError, first_line
from strop.runs.folder import CHECKPOINTS, FORMAT_VERSION

FACTS, TENSORS = "trainer.json", "trainer.safetensors"


def checkpoint_name(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step}"


def shard_name(rank: int) -> str:
    return f"trainer-{rank}.safetensors"


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in (run / CHECKPOINTS).glob("*"))
    return sorted(int(name[1]) for name in names if name)


def read_facts(folder: Path) -> dict[str, Any]:
    try:
        facts = json.loads((folder / FACTS).read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(folder, error) from None
    if facts["format_version"] > FORMAT_VERSION:
        raise StropError(f"{folder} was written by a newer Strop. Upgrade to resume it.")
    return facts


def damaged(folder: Path, error: Exception) -> StropError:
    return StropError(
        f"The checkpoint {folder} is damaged: {first_line(error)}. "
        "Move it away to resume from the one before."
    )


def prune(run: Path, limit: int, best: int | None) -> None:
    for step in saved_steps(run)[:-limit]:
        if step != best:
            folder = run / checkpoint_name(step)
            # First out of sight, so that half of it is never seen.
            doomed = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(folder.rename(doomed))
