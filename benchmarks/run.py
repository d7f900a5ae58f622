"""Times Strop and its peers side by side on a CPU, one process at a time. Linux only."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from environments import (
    ENVIRONMENT_OF,
    common_parser,
    python_for,
    require_tcmalloc,
    variables_for,
    versions,
)
from job import Job
from models import model_for
from workloads import COMPILE, WORKLOADS

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Result:
    tokens: int
    seconds: float
    peak_bytes: int
    first_seconds: float | None = None  # from the command to its first token or step

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def main() -> int:
    arguments = parse_arguments()
    require_tcmalloc()
    chosen = {
        name: ["strop", *(peer for peer in WORKLOADS[name].peers if peer in arguments.peers)]
        for name in arguments.workloads
    }
    for contestant in dict.fromkeys(name for names in chosen.values() for name in names):
        print(f"- {contestant}: {versions(contestant)}")
    measure("strop", COMPILE, arguments)
    print("\n| Workload | Tool | Tokens | Seconds | Tokens/s | Peak GB | First, s | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|", flush=True)
    failures = 0
    for workload, contestants in chosen.items():
        results: dict[str, Result | None] = {}
        for contestant in contestants:
            results[contestant] = measure(contestant, workload, arguments)
            failures += results[contestant] is None
            cells = describe(results[contestant], results["strop"])
            print(f"| `{workload}` | {contestant} | {cells} |", flush=True)
    return int(failures > 0)


def parse_arguments() -> argparse.Namespace:
    names = [name for name in WORKLOADS if name != COMPILE]
    parser = common_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    peers = [name for name in ENVIRONMENT_OF if name != "strop"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    return parser.parse_args()


def measure(
    contestant: str, workload: str, arguments: argparse.Namespace, **settings: Any
) -> Result | None:
    """`settings` are further fields of the Job."""
    work = WORKLOADS[workload]
    dtype = work.dtype or (arguments.dtype if "strop" in contestant else arguments.peer_dtype)
    model = model_for(work.model or arguments.model, contestant, work.kind)
    with tempfile.TemporaryDirectory() as scratch:
        data = str(arguments.data.resolve())
        job = Job(contestant, workload, model, data, dtype, scratch, time.time(), **settings)
        command = [python_for(contestant), HERE / "job.py", json.dumps(asdict(job))]
        log, result = Path(scratch, "log"), Path(scratch, "result.json")
        with log.open("w") as output:
            process = subprocess.Popen(
                command, stdout=output, stderr=output, env=variables_for(contestant)
            )
            peak = wait_for_peak_memory(process.pid)
            process.wait()
        if not result.exists():
            print(f"{contestant} failed on {workload}:\n{log.read_text()[-3000:]}", file=sys.stderr)
            return None
        if job.dry_run:
            found = json.loads(Path(scratch, "estimate.json").read_text())
            return Result(found["tokens"], found["seconds"], found["peak_bytes"])
        first = Path(scratch, "first")
        delay = float(first.read_text()) - job.started if first.exists() else None
        return Result(**json.loads(result.read_text()), peak_bytes=peak, first_seconds=delay)


def wait_for_peak_memory(pid: int) -> int:
    """Resident memory, with that of any workers (less what they share) sampled twice a second."""
    parent, peak = psutil.Process(pid), 0
    while not (ended := os.wait4(pid, os.WNOHANG))[0]:
        with contextlib.suppress(psutil.Error):
            workers = [child.memory_info() for child in parent.children(recursive=True)]
            peak = max(peak, parent.memory_info().rss + sum(w.rss - w.shared for w in workers))
        time.sleep(0.5)
    return max(peak, ended[2].ru_maxrss * 1024)


def describe(result: Result | None, strop: Result | None) -> str:
    if result is None:
        return "failed | | | | |"
    ratio = f"{strop.speed / result.speed:.2f}x" if strop and strop is not result else ""
    first = f"{result.first_seconds:.1f}" if result.first_seconds else ""
    return (
        f"{result.tokens:,} | {result.seconds:.1f} | {result.speed:,.1f} | "
        f"{result.peak_bytes / 1e9:.2f} | {first} | {ratio}"
    )


if __name__ == "__main__":
    sys.exit(main())
