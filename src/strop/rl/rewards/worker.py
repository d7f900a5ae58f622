"""A process for what an answer can stall inside C code: sympy and regular expressions."""

import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from typing import Any

from strop.errors import StropError, first_line
from strop.rl.rewards.deadline import Overdue

LONGEST_SECONDS = 10.0  # these checks take milliseconds, or forever


class Worker:
    """Calls `module:function`, which only the process imports. It starts when first needed."""

    def __init__(self, function: str, seconds: float) -> None:
        self._function, self._seconds = function, min(seconds, LONGEST_SECONDS)
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self, *arguments: Any) -> Any:
        process, self._process = self._process or self._start(), None
        assert process.stdin and process.stdout
        try:
            pickle.dump(arguments, process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
            self._process = process
        except (EOFError, BrokenPipeError):
            if process.wait() == -signal.SIGALRM:
                raise Overdue from None
            raise StropError(f"its process ended with status {process.returncode}.") from None
        finally:
            if self._process is None:
                _end(process)
        if isinstance(answer, StropError):
            raise answer
        return answer

    def _start(self) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._function, str(self._seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # after Ctrl-C, the trainer still finishes its step
        )
        weakref.finalize(self, _end, process)
        return process


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _serve(name: str, seconds: float) -> None:
    """It ends itself at the deadline, so it can't outlive even a trainer that was killed."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    function = pkgutil.resolve_name(name)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with suppress(EOFError, BrokenPipeError):
        while True:
            arguments = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                answer = function(*arguments)
            except Exception as error:
                answer = StropError(f"{type(error).__name__}: {first_line(error)}")
            signal.setitimer(signal.ITIMER_REAL, 0)
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]))
