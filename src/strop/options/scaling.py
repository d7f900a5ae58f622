"""More than one process: a run's ranks, and an engine apart from the trainer."""

import os
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from strop.options.base import OnlyFor, Options
from strop.options.engines import HERE
from strop.options.sampling import RL

SERVER = OnlyFor("vllm_mode", "server")


def launched_size() -> int:
    """How many ranks torchrun, or a launcher like it, has started. 0 if there is none."""
    is_launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return int(os.environ["WORLD_SIZE"]) if is_launched else 0


class ProcessOptions(Options):
    """Processes"""

    nproc: PositiveInt = 1
    """How many ranks to start, each on a device of its own. torchrun's own count replaces it."""


class RankOptions(ProcessOptions):
    """Ranks"""

    fsdp: bool | None = None
    """Split the weights, their gradients and the optimizer's state between the ranks. By default,
    only if they would not fit on one device."""
    ddp_timeout: PositiveInt = 7200
    """The seconds that a rank waits for others that are alive."""
    ray_address: Annotated[str, Field(min_length=1)] | None = None
    """Start the ranks on this Ray cluster, given as `host:port` or `auto`."""
    ray_max_failures: NonNegativeInt = 3
    """How often Ray restarts the run after losing a worker."""


class SamplerOptions(Options):
    """Where rollouts come from"""

    vllm_mode: Annotated[Literal["colocate", "server"], RL] = "colocate"
    """Sample on the trainer's own devices, or from `strop rollout`, with whatever engine it has."""
    vllm_server_host: Annotated[str, Field(min_length=1), RL, SERVER] = "127.0.0.1"
    """Where `strop rollout` listens. Its token is read from the variable STROP_API_KEY."""
    vllm_server_port: Annotated[int, Field(ge=1, le=65535), RL, SERVER] = 8000
    """The port of `strop rollout`."""
    vllm_server_timeout: Annotated[PositiveFloat, RL, SERVER] = 240.0
    """The seconds for which the server may be out of reach, before the run saves and stops."""
    weight_transport: Annotated[Literal["http", "broadcast", "ipc"], RL, SERVER] = "http"
    """How weights reach the server: in requests, by a process group, or by CUDA IPC on one host."""
    async_generate: Annotated[bool, RL, SERVER] = False
    """The server samples the next generation while this one is trained on."""
    sleep_level: Annotated[Annotated[int, Field(ge=0, le=2)] | None, RL, HERE] = None
    """What a colocated engine gives back during training. 0: nothing. 1: its KV cache, and any
    weights of its own move to the host. 2: those weights are dropped. By default 1."""
    offload_model: Annotated[bool, RL, HERE] = False
    """While a colocated engine samples, keep the weights that it does not read on the host."""
    offload_optimizer: Annotated[bool, RL, HERE] = False
    """The same for the optimizer's state."""
