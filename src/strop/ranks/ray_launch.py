"""`ray_address`: runs ranks on a Ray cluster. Ray's driver is a child, so that its logging, its
signal handlers and its ways of exiting stay out of the caller's process."""

import importlib.util
import os
import re
import socket
import tempfile
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from strop.errors import Stopped, StropError, install_hint
from strop.options.scaling import RankOptions
from strop.ranks.group import Ranks
from strop.ranks.spawning import Child, Surroundings, packed, passing_signals, surroundings

PATIENCE = 600  # seconds to wait for free devices, or for a node to be replaced
_SENT = re.compile(
    "(STROP|HF|HUGGING_FACE|TRANSFORMERS|TOKENIZERS|WANDB|MLFLOW|VLLM|SGLANG|NCCL|GLOO|TORCH"
    "|PYTORCH|OMP|NUMBA)_(?!HOST_IP)"
)
_DRIVER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its own address by way of a public one
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more actor, whose notice no rank reads
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@dataclass(frozen=True)
class Plan:
    """What the driver and the workers are told."""

    work: bytes
    options: RankOptions
    device: str
    found: Surroundings
    directory: str
    patience: int
    probe: Path  # a file that shows whether a node sees the output's folder


def run_on_ray[T](
    work: Callable[[Ranks, bool], T], options: RankOptions, device: str, output: Path
) -> T:
    """As `run_on_ranks`. `work` is also told whether Ray has restarted it."""
    if not importlib.util.find_spec("ray"):
        raise missing_extra()
    if options.ray_address != "auto":
        _check_reachable(str(options.ray_address))
    own = RankOptions(**{name: getattr(options, name) for name in RankOptions.model_fields})
    with tempfile.TemporaryDirectory(prefix="strop-ray-") as folder, ExitStack() as stack:
        probe = _leave_probe(output.resolve())
        stack.callback(probe.unlink, missing_ok=True)
        plan = Plan(packed(work), own, device, surroundings(), str(Path.cwd()), PATIENCE, probe)
        terminal = [stack.enter_context(os.fdopen(os.dup(n), "wb")).fileno() for n in (1, 2)]
        log = stack.enter_context(Path(folder, "log").open("wb"))
        task = partial(_drive, plan, folder, terminal)
        settings = {"env": os.environ | _DRIVER, "pass_fds": terminal, "stdout": log, "stderr": log}
        with closing(Child("Ray's driver", task, plan.found, folder, **settings)) as driver:
            with passing_signals([driver]) as signals:
                driver.process.wait()
            outcome = driver.outcome()
        if isinstance(outcome, BaseException):
            raise Stopped(signals[0]) if signals else outcome
    return outcome


def missing_extra() -> StropError:
    return StropError(f"ray_address needs Ray Train. {install_hint('ray')}")


def _drive(plan: Plan, folder: str, terminal: list[int]) -> Any:
    try:
        from strop.ranks.ray_driver import Driver
    except ImportError:
        raise missing_extra() from None
    # They travel with the task: Ray would show a runtime environment in its logs and dashboard.
    variables = {name: value for name, value in os.environ.items() if _SENT.match(name)}
    return Driver(plan, terminal).run(variables, folder)


def _check_reachable(address: str) -> None:
    """Ray itself would try for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise StropError(f"ray_address should be the head node's host:port or auto, not {address}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StropError(f"Can't reach a Ray cluster at {address}: {reason}.") from None


def _leave_probe(output: Path) -> Path:
    place = next(path for path in (output, *output.parents) if path.exists())
    probe = place / f".strop-{uuid.uuid4().hex}"
    try:
        probe.touch()
    except OSError as error:
        raise StropError(f"Can't use {output} as the run folder: {error.strerror}.") from None
    return probe
