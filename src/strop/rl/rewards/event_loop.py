"""Runs async rewards side by side. They share a loop that lasts, since clients bind to theirs."""

import asyncio
import threading
from concurrent.futures import wait
from contextlib import closing, suppress
from functools import cache
from typing import Any

from strop.rl.rewards.deadline import SECONDS_TO_CLEAN_UP, Call, Overdue, interrupt


def outcomes_within(seconds: float, calls: list[Call]) -> list[Any]:
    """For each async call: what it returns, the exception that it raises, or an Overdue."""
    if not calls:
        return []
    loop, thread = _shared_loop()
    futures = [asyncio.run_coroutine_threadsafe(_outcome_of(call), loop) for call in calls]
    try:
        done, late = wait(futures, min(seconds, threading.TIMEOUT_MAX))
    finally:
        for future in futures:
            future.cancel()
    outcomes = [f.result() if f in done and not f.cancelled() else Overdue() for f in futures]
    if not late or _responds(loop):
        return outcomes
    # One of them blocks instead of awaiting, and has held up the others.
    loop.call_soon_threadsafe(loop.stop)
    interrupt(thread)
    _shared_loop.cache_clear()
    return [
        outcomes_within(seconds, [call])[0] if future in late and len(calls) > 1 else outcome
        for call, future, outcome in zip(calls, futures, outcomes, strict=True)
    ]


@cache
def _shared_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """It has a thread of its own, since the caller's may run a loop already, as in a notebook."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        with suppress(Overdue), closing(loop):
            loop.run_forever()
            loop.run_until_complete(asyncio.sleep(0))  # lets cancelled tasks end

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return loop, thread


async def _outcome_of(call: Call) -> Any:
    try:
        return await call()
    except (Exception, SystemExit, Overdue) as error:
        return error


def _responds(loop: asyncio.AbstractEventLoop) -> bool:
    answered = threading.Event()
    loop.call_soon_threadsafe(answered.set)
    return answered.wait(SECONDS_TO_CLEAN_UP)
