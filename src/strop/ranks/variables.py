"""Environment variables for the processes that a job starts."""

import os
import re
import sys

# A process that saw these, such as vLLM's, would take itself for one of the ranks.
LAUNCHER = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+")
RANKS_ON_LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def thread_share(count: int) -> dict[str, str]:
    """For each of `count` processes on this machine."""
    return {"OMP_NUM_THREADS": str(max(usable_cores() // count, 1))}
