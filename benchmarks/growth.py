"""CPU time and peak memory at ten times the rows, steps and clients, on a tiny model. Linux only.

Each size runs in a process of its own, after a small job that has paid for imports and compiling.
"""

import argparse
import asyncio
import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx

from strop.cli import main as strop

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for its tiny models

REQUESTS_A_CLIENT = 50
WORKLOADS = {  # the usual size, and what it counts
    "data": (50_000, "rows"),
    "infer": (2_000, "rows"),
    "sft": (200, "steps"),
    "grpo": (100, "steps"),
    "serve": (16, "clients"),
}
# The cache has a fixed size, as its pages become resident only once they are used.
MODEL = "--model model --dtype float32 --kv_cache_tokens 16384"
COMMANDS = {
    "data": "data --model model --dataset {size}.jsonl --summary",
    "infer": f"infer {MODEL} --dataset {{size}}.jsonl --max_new_tokens 16 --result_path {{out}}",
    "sft": "train --model model --dtype float32 --dataset 1000.jsonl --batch_size 8 "
    "--max_steps {size} --save_steps 50 --save_total_limit 1 --output_dir {out}",
    "grpo": f"train {MODEL} --dataset 1000.jsonl --stage grpo --reward_funcs reward.py:length "
    "--batch_size 2 --num_generations 4 --max_completion_length 8 --max_steps {size} "
    "--output_dir {out}",
}


def used() -> tuple[float, float]:
    """CPU seconds with those of ended workers, and the peak of resident megabytes."""
    own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(use.ru_utime + use.ru_stime for use in (own, workers)), own.ru_maxrss * 1024 / 1e6


def measure(name: str, size: int) -> tuple[float, float]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if name == "serve":
        return measure_server(size)
    for count in 10, size:
        before, _ = used()
        if strop(COMMANDS[name].format(size=count, out=f"{name}-{size}-{count}").split()):
            raise RuntimeError(Path("log").read_text())
    return used()[0] - before, used()[1]


def measure_server(clients: int) -> tuple[float, float]:
    """The clients are a thread of this process, whose time is left out."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, found = free.getsockname()[1], []

    async def client(number: int) -> None:
        link = httpx.AsyncHTTPTransport(retries=12, verify=False)  # plain HTTP needs no roots
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", transport=link) as http:
            while not (await http.get("/health", timeout=None)).is_success:
                await asyncio.sleep(0.2)
            for turn in range(REQUESTS_A_CLIENT):
                body = {"prompt": f"{number} + {turn}", "max_tokens": 8, "stream": True}
                (await http.post("/v1/completions", json=body, timeout=None)).raise_for_status()

    async def load() -> None:
        try:
            await client(-1)
            before = used()[0] - time.thread_time()
            await asyncio.gather(*map(client, range(clients)))
            found.append((used()[0] - time.thread_time() - before, used()[1]))
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=asyncio.run, args=(load(),), daemon=True).start()
    strop(f"serve {MODEL} --port {port}".split())
    if not found:
        raise RuntimeError(Path("log").read_text())
    return found[0]


def write_inputs(sizes: set[int]) -> None:
    from support import sums, write_rows, write_tiny_model

    write_tiny_model("model", "llama")
    Path("reward.py").write_text("def length(completions): return list(map(len, completions))")
    for size in sizes:
        write_rows(Path(f"{size}.jsonl"), sums(size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    sizes = {n: (WORKLOADS[n][0], 10 * WORKLOADS[n][0]) for n in parser.parse_args().workloads}
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(1, context, max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        os.chdir(folder)
        pool.submit(write_inputs, {10, 1000}.union(*sizes.values())).result()
        print("| Workload | Usual size | CPU seconds | At 10x | Ratio | Peak MB | At 10x |")
        print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
        for name, both in sizes.items():
            (short, small), (long, large) = (pool.submit(measure, name, n).result() for n in both)
            print(
                f"| {name} | {both[0]:,} {WORKLOADS[name][1]} | {short:.1f} | {long:.1f} "
                f"| {long / short:.1f} | {small:,.0f} | {large:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
