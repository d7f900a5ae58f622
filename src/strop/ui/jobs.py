"""Commands that the page has started. Each has a folder, so they outlive the UI."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.errors import StropError
from strop.runs.processes import identity_of, is_alive, is_here

JOBS, RECORD, LOG, OUTPUT, EXIT_CODE = ".jobs", "job.json", "log", "output", "exit-code"
STOP_ASKED = "stop-asked"
TAIL_BYTES, PATIENCE = 2**14, 10
NO_WORD = "The process ended without saying why. It may have been killed, perhaps for memory."


@dataclass(frozen=True)
class Job:
    folder: Path
    kind: str
    arguments: list[str]
    facts: dict[str, Any]  # for the page
    process: dict[str, Any]  # see `runs.processes`

    @property
    def started(self) -> float:
        return self.process["started"]

    @property
    def is_alive(self) -> bool:
        return is_alive(self.process)

    @property
    def ended(self) -> float:
        """When it was last heard of."""
        with suppress(OSError):
            return max(path.stat().st_mtime for path in self.folder.iterdir())
        return self.started

    @property
    def state(self) -> str:
        was_asked = (self.folder / STOP_ASKED).exists()
        if self.is_alive:
            return "stopping" if was_asked else "running"
        if (code := tail(self.folder / EXIT_CODE)) == "0":
            return "finished"
        return "stopped" if int(code or 0) > 128 or (was_asked and not code) else "failed"

    @property
    def log(self) -> str:
        return tail(self.folder / LOG)

    @property
    def cause(self) -> str:
        """Of a job that failed."""
        if not tail(self.folder / EXIT_CODE):
            return NO_WORD
        _, mark, message = f"\n{self.log}".rpartition("\nstrop: ")
        return (message if mark else self.log.rstrip().rpartition("\n")[2]).strip()

    @property
    def output(self) -> Any:
        """The JSON that it has printed last, if any."""
        with suppress(OSError, ValueError, IndexError):
            return json.loads((self.folder / OUTPUT).read_bytes().splitlines()[-1])
        return None

    @property
    def url(self) -> str | None:
        """A server's, once it is ready."""
        with suppress(OSError), (self.folder / LOG).open(errors="replace") as log:
            found = (re.fullmatch(r"Serving .* at (http://\S+)\n", line) for line in log)
            return next((match[1] for match in found if match), None)
        return None

    def stop(self) -> None:
        """A run saves a checkpoint first."""
        with suppress(OSError):
            if self.is_alive:
                os.kill(self.process["pid"], signal.SIGTERM)
                (self.folder / STOP_ASKED).touch()

    def kill(self) -> None:
        """Returns once it has ended, and its memory is free."""
        with suppress(OSError):
            if self.is_alive:
                (self.folder / STOP_ASKED).touch()
                os.killpg(self.process["pid"], signal.SIGKILL)
                deadline = time.monotonic() + PATIENCE
                while self.is_alive and time.monotonic() < deadline:
                    time.sleep(0.02)

    def forget(self) -> None:
        if not self.is_alive:
            shutil.rmtree(self.folder, ignore_errors=True)


class Jobs:
    def __init__(self, runs: Path) -> None:
        self._folder = runs / JOBS

    def start(self, kind: str, arguments: list[str], key: str | None = None, **facts: Any) -> Job:
        """`key` is a server's. It stays out of the arguments, which other users can see."""
        variables = os.environ | ({"STROP_API_KEY": key} if key else {})
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=f"{kind}-", dir=self._folder))
            program = sys.executable, "-Pm", "strop.ui.job_process"
            command = [*program, str(folder / EXIT_CODE), *arguments]
            with (folder / OUTPUT).open("wb") as output, (folder / LOG).open("wb") as log:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=log,
                    env=variables,
                    start_new_session=True,  # Ctrl-C in the UI's terminal is not for it
                )
            job = Job(
                folder, kind, arguments, facts, identity_of(process.pid) | {"started": time.time()}
            )
            threading.Thread(target=process.wait, daemon=True).start()
            (draft := folder / f".{RECORD}").write_text(json.dumps(vars(job) | {"folder": None}))
            draft.replace(folder / RECORD)
        except (OSError, ValueError) as error:
            raise StropError(f"Can't start the job: {error}") from None
        return job

    def of_kind(self, *kinds: str) -> list[Job]:
        """The newest first. Another machine's are left out until they have ended."""
        jobs = []
        for path in (path for kind in kinds for path in self._folder.glob(f"{kind}-*/{RECORD}")):
            with suppress(OSError, ValueError, TypeError):
                jobs.append(Job(**json.loads(path.read_bytes()) | {"folder": path.parent}))
        jobs = [job for job in jobs if is_here(job.process) or (job.folder / EXIT_CODE).exists()]
        return sorted(jobs, key=lambda job: -job.started)

    def discard(self, *kinds: str) -> None:
        for job in self.of_kind(*kinds):
            job.kill()
            job.forget()

    def named(self, name: str) -> Job | None:
        return next((job for job in self.of_kind("*") if job.folder.name == name), None)


def tail(path: Path) -> str:
    """A file's last lines, or nothing."""
    with suppress(OSError), path.open("rb") as file:
        start = file.seek(max(path.stat().st_size - TAIL_BYTES, 0))
        text = file.read().decode(errors="replace")
        return text.partition("\n")[2] or text if start else text
    return ""
