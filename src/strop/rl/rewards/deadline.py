"""Stops a function that runs too long, without moving it out of this process."""

import ctypes
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Call = Callable[[], Any]
SECONDS_TO_CLEAN_UP = 1.0  # then it is interrupted again, as it may have swallowed the exception


class Overdue(BaseException):
    """Not an Exception, so that a reward's own `except Exception` lets it through."""


def outcome_of(call: Call) -> Any:
    """What the call returns, or the exception that it raises."""
    try:
        return call()
    except (Exception, SystemExit, Overdue) as error:
        return error


def outcome_within(seconds: float, call: Call) -> Any:
    """Like `outcome_of`, but an Overdue if the call had to be stopped."""
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGVTALRM"):
        return _under_signals(seconds, call)
    return _in_a_thread(seconds, call)


def interrupt(thread: threading.Thread) -> None:
    """Raises Overdue in the thread, once it next runs Python code."""
    if thread.is_alive() and thread.ident:
        raised = ctypes.py_object(Overdue)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), raised)


def _under_signals(seconds: float, call: Call) -> Any:
    """SIGALRM stays free, since rewards use it for timeouts of their own (math-verify does).

    A watchdog thread ends a call that waits. It can't run while a regex holds the GIL, so a timer
    of CPU time sends the same signal.
    """
    due, running, stopped = time.monotonic() + seconds, False, False
    caller, finished = threading.get_ident(), threading.Event()

    def stop(*_: Any) -> None:
        nonlocal due, stopped
        if running and time.monotonic() >= due:
            due, stopped = time.monotonic() + SECONDS_TO_CLEAN_UP, True
            raise Overdue

    def watch() -> None:
        while not finished.wait(min(max(due - time.monotonic(), 0.01), threading.TIMEOUT_MAX)):
            signal.pthread_kill(caller, signal.SIGVTALRM)

    def stoppable() -> Any:
        nonlocal running
        try:
            running = True
            return call()
        finally:
            running = False

    watchdog = threading.Thread(target=watch, daemon=True)
    handler = signal.signal(signal.SIGVTALRM, stop)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, min(seconds, 1), min(seconds, 1))
    watchdog.start()
    try:
        outcome = outcome_of(stoppable)
    finally:
        running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        finished.set()
        watchdog.join()
        # By default the signal kills, and one may still be on its way.
        signal.signal(signal.SIGVTALRM, handler or signal.SIG_IGN)
    return Overdue() if stopped else outcome


def _in_a_thread(seconds: float, call: Call) -> Any:
    """Signals reach only the main thread. A call that waits is left behind, to end on waking."""
    outcomes = []

    def work() -> None:
        with suppress(Overdue):
            outcomes.append(outcome_of(call))

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(min(seconds, threading.TIMEOUT_MAX))
    if outcomes:
        return outcomes[0]
    interrupt(thread)
    thread.join(min(seconds, SECONDS_TO_CLEAN_UP))
    return Overdue()
