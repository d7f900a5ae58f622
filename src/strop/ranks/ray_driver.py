"""Ray's driver: it starts Ray Train, shows what the ranks write, and passes signals on to them."""

import atexit
import os
import signal
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from strop.background import in_background
from strop.errors import Stopped, StropError, first_line
from strop.ranks.ray_launch import Plan
from strop.ranks.ray_worker import PAUSE, Board, NoProcessGroup, Worker
from strop.ranks.spawning import root_error

# In seconds.
CONNECTING = 90
QUIET = 30  # with no word from a worker, before none is taken to be running


class Driver:
    def __init__(self, plan: Plan, terminal: list[int]) -> None:
        """`terminal` has the caller's stdout and stderr."""
        self._plan, self._options, self._terminal = plan, plan.options, terminal
        self._signals: list[int] = []

    def run(self, variables: dict[str, str], storage: str) -> Any:
        try:
            self._connect()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda number, _: self._signals.append(number))
            return self._fit(variables, storage)
        except (StropError, Stopped):
            raise
        except Exception as error:
            raise StropError(f"Ray failed: {_gist(error)}") from None
        finally:
            # Ray's own exit waits for its threads. The cluster ends a lost driver's actors.
            atexit.register(os._exit, 0)

    def _connect(self) -> None:
        address = self._options.ray_address
        try:
            in_background(partial(ray.init, address, log_to_driver=False)).result(CONNECTING)
        except Exception as error:
            reason = "it does not answer" if isinstance(error, TimeoutError) else first_line(error)
            raise StropError(
                f"Can't join the Ray cluster at {address}: {reason.partition('. ')[0].rstrip('.')}."
                " Run the command on one of its nodes."
            ) from None

    def _fit(self, variables: dict[str, str], storage: str) -> Any:
        options, unit = self._options, self._unit()
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        board = ray.remote(Board).options(num_cpus=0, scheduling_strategy=here).remote()
        failures = FailureConfig(max_failures=options.ray_max_failures)
        worker = Worker(self._plan, variables, board)
        trainer = DataParallelTrainer(
            lambda: worker.run(),
            backend_config=NoProcessGroup(),
            scaling_config=ScalingConfig(num_workers=options.nproc, use_gpu=unit == "GPU"),
            run_config=RunConfig(name="strop", storage_path=storage, failure_config=failures),
        )
        fitting = in_background(trainer.fit)  # on the main thread, it would abort at Ctrl-C
        outcomes = self._watch(board, fitting, unit)
        error, failure = root_error(outcomes.values()), fitting.exception()
        if not failure:
            return error or outcomes[0]
        if not (lost := getattr(failure, "worker_failures", None)):
            raise failure
        reason = _gist(next(iter(lost.values())))
        raise StropError(
            f"The run has lost a worker, and ray_max_failures is {options.ray_max_failures}, so "
            f"Ray does not restart it again. {reason}"
        )

    def _unit(self) -> str:
        """What each rank takes one of."""
        device, count, owned = self._plan.device, self._options.nproc, ray.cluster_resources()
        unit = "GPU" if device == "cuda" or (device == "auto" and owned.get("GPU")) else "CPU"
        if owned.get(unit, 0) < count:
            raise StropError(
                f"nproc {count} needs a {unit} for each rank, and the Ray cluster has "
                f"{owned.get(unit, 0):g}. Lower nproc, or add nodes."
            )
        return unit

    def _watch(self, board: Any, fitting: Future[Any], unit: str) -> dict[int, Any]:
        """Each rank's outcome in the last attempt."""
        need, patience = f"{self._options.nproc} free {unit}s", self._plan.patience
        has_said, attempts = False, 1
        while True:
            is_over = fitting.done()
            news = ray.get(board.read.remote(list(self._signals)))
            for stream, written in news.output:
                self._show(written, stream)
            if is_over:
                return news.outcomes
            if news.attempts > attempts:
                self._show(b"A worker was lost. Ray has restarted the ranks.\n")
                has_said, attempts = False, news.attempts
            is_idle = news.silence > QUIET
            if self._signals and (is_idle or not news.attempts):
                raise Stopped(self._signals[0])
            if is_idle and not has_said:
                self._show(f"Waiting for Ray to start the ranks, which need {need}.\n".encode())
                has_said = True
            if news.silence > patience:
                raise StropError(
                    f"Ray has not started the ranks in {patience} seconds. They need {need}, "
                    "so see whether another job holds those, or a node is gone."
                )
            time.sleep(PAUSE)

    def _show(self, written: bytes, stream: int = 1) -> None:
        with suppress(OSError):  # a closed terminal must not end the run
            while written:
                written = written[os.write(self._terminal[stream], written) :]


def _gist(error: BaseException) -> str:
    """Ray's errors put a traceback before the cause."""
    return f"{(str(error).strip() or type(error).__name__).splitlines()[-1].strip():.500}"
