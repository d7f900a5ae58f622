"""A worker of Ray Train. Its rank is a child, as under `nproc`: Ray would run it on a thread,
where no signal can stop it between two steps."""

import os
import socket
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import barrier, broadcast_from_rank_zero

from strop.errors import Stopped, StropError
from strop.ranks.group import RankLostError
from strop.ranks.ray_launch import Plan
from strop.ranks.spawning import GRACE, Child, DiedError, as_rank, root_error
from strop.ranks.variables import thread_share

PAUSE = 0.2  # seconds between two looks at the board
Output = list[tuple[int, bytes]]  # 0 is stdout, and 1 stderr


class _SharingGpus(Backend):  # type: ignore[misc]
    share_cuda_visible_devices = True  # a node's ranks see one another's, as under torchrun


class NoProcessGroup(BackendConfig):  # type: ignore[misc]
    """The ranks start their process group themselves."""

    backend_cls = _SharingGpus


@dataclass
class News:
    attempts: int = 0
    signals: list[int] = field(default_factory=list)
    outcomes: dict[int, Any] = field(default_factory=dict)  # of the ranks that have ended
    output: Output = field(default_factory=list)
    silence: float = 0.0  # seconds since a worker has posted


class Board:
    """An actor beside the driver, through which it and the workers keep in touch."""

    def __init__(self) -> None:
        self._news, self._heard = News(), time.monotonic()

    def begin(self) -> int:
        self._news = replace(self._news, attempts=self._news.attempts + 1, outcomes={})
        return self._news.attempts

    def post(self, attempt: int, output: Output, outcomes: dict[int, Any]) -> News:
        self._heard = time.monotonic()
        self._news.output += output
        if attempt == self._news.attempts:
            self._news.outcomes |= outcomes
        return replace(self._news, output=[])

    def read(self, signals: list[int]) -> News:
        news, self._news = self._news, replace(self._news, signals=signals, output=[])
        return replace(news, silence=time.monotonic() - self._heard)


class Worker:
    def __init__(self, plan: Plan, variables: dict[str, str], board: Any) -> None:
        self._plan, self._variables, self._board = plan, variables, board

    def run(self) -> None:
        """Raises only what is worth a restart. All else reaches the driver by the board."""
        self._context, self._ip = ray.train.get_context(), ray.util.get_node_ip_address()
        self._rank = self._context.get_world_rank()
        with ExitStack() as stack:
            listener, call = None, None
            if self._rank == 0:
                family = socket.AF_INET6 if ":" in self._ip else socket.AF_INET
                server = stack.enter_context(socket.create_server((self._ip, 0), family=family))
                listener = server.fileno()
                call = ray.get(self._board.begin.remote()), server.getsockname()[:2]
            self._attempt, meeting = broadcast_from_rank_zero(call)
            if not self._all_can_start():
                return
            # Beside Ray's own logs, since a worker that is killed leaves it behind.
            session = (runtime := ray.get_runtime_context()).get_session_name()
            place = Path(runtime.get_temp_dir(), session)
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="strop-", dir=place))
            logs = [Path(folder, name) for name in ("stdout", "stderr")]
            out, err = (stack.enter_context(log.open("ab")) for log in logs)
            child = self._start(meeting, listener, folder, stdout=out, stderr=err)
            stack.enter_context(closing(child))
            news = self._attend(child, [stack.enter_context(log.open("rb")) for log in logs])
        error = root_error(news.outcomes.values())
        if isinstance(error, DiedError | RankLostError) and not news.signals:
            raise error

    def _all_can_start(self) -> bool:
        plan = self._plan
        needed = {plan.directory: Path(plan.directory)}
        needed |= {str(plan.probe.parent): plan.probe} if self._attempt == 1 else {}
        if unseen := next((name for name, path in needed.items() if not path.exists()), None):
            message = (
                f"The Ray node {self._ip} does not see this machine's {unseen}. All nodes must "
                "share the working folder, the run folder, the model and the data."
            )
            self._post([], {self._rank: StropError(message)})
        barrier()
        if self._rank == 0:
            plan.probe.unlink(missing_ok=True)
        news = self._post([], {})
        if news.signals:
            news = self._post([], {self._rank: Stopped(news.signals[0])})
        barrier()  # all must come to the same answer
        return not self._post([], {}).outcomes

    def _start(self, meeting: Any, listener: int | None, folder: str, **streams: Any) -> Child:
        plan, context = self._plan, self._context
        local_size = context.get_local_world_size()
        seat = self._rank, context.get_world_size(), context.get_local_rank(), local_size
        place = (*seat, meeting, listener), plan.device, plan.options.ddp_timeout
        task = partial(as_rank, plan.work, *place, self._attempt > 1)
        variables = _interface(self._ip) | os.environ | thread_share(local_size) | self._variables
        variables["PYTHONUNBUFFERED"] = "1"
        settings = {
            "env": variables,
            "cwd": plan.directory,
            "pass_fds": [listener] * bool(listener),
        }
        return Child(f"Rank {self._rank}", task, plan.found, folder, **settings, **streams)

    def _attend(self, child: Child, logs: list[IO[bytes]]) -> News:
        """Until all ranks have ended: a restart must not cut short the others' checkpoint."""
        passed, deadline = 0, float("inf")
        while True:
            own = {} if child.process.poll() is None else {self._rank: child.outcome()}
            output = [(stream, new) for stream, log in enumerate(logs) if (new := log.read())]
            news = self._post(output, own)
            for number in news.signals[passed:]:
                child.process.send_signal(number)
            passed = len(news.signals)
            if isinstance(root_error(news.outcomes.values()), StropError):
                deadline = min(deadline, time.monotonic() + GRACE)
            if len(news.outcomes) == self._plan.options.nproc or time.monotonic() > deadline:
                return news
            time.sleep(PAUSE)

    def _post(self, output: Output, outcomes: dict[int, Any]) -> News:
        return ray.get(self._board.post.remote(self._attempt, output, outcomes))


def _interface(ip: str) -> dict[str, str]:
    """Gloo would go by the host's name, which often stands for a loopback address."""
    cards = psutil.net_if_addrs().items()
    names = [name for name, addresses in cards if any(one.address == ip for one in addresses)]
    return {"GLOO_SOCKET_IFNAME": names[0]} if names else {}
