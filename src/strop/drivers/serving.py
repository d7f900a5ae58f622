"""Answers Strop's calls, which are lines of JSON on the socket that is this process's input.

Usage: python -m strop.drivers.serving ENGINE
"""

import asyncio
import importlib
import json
import os
import socket
import sys
import traceback
from contextlib import aclosing, suppress
from typing import Any

from strop.drivers import Driver

LONGEST_LINE = 2**30


def main(engine: str) -> None:
    line = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or the engine's workers would hold it open
    module = importlib.import_module(f"strop.drivers.{engine}")  # while Strop prepares files
    with line.makefile("rb") as file:
        if not (first := file.readline()):
            return
    start = json.loads(first)
    try:
        driver: Driver = module.start(**start["arguments"])
    except Exception as error:
        line.sendall(_failure(start["id"], error))
        return
    line.sendall(_encoded(id=start["id"], result=driver.longest))
    try:
        if driver.loop.is_running():  # on a thread of the engine's
            asyncio.run_coroutine_threadsafe(_serve(driver, line), driver.loop).result()
        else:
            driver.loop.run_until_complete(_serve(driver, line))
    finally:
        driver.close()


async def _serve(driver: Driver, line: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=line, limit=LONGEST_LINE)
    jobs = asyncio.create_task(driver.watch()), asyncio.create_task(_read(driver, reader, writer))
    done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


async def _read(driver: Driver, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    calls: dict[int, asyncio.Task[None]] = {}

    async def answer(number: int, name: str, arguments: dict[str, Any]) -> None:
        try:
            result = getattr(driver, name)(**arguments)
            if name == "generate":
                async with aclosing(result):
                    async for part in result:
                        writer.write(_encoded(id=number, part=part))
            writer.write(_encoded(id=number, result=None if name == "generate" else await result))
        except Exception as error:
            writer.write(_failure(number, error))
        finally:
            calls.pop(number, None)

    with suppress(ConnectionError):
        async for text in reader:
            call = json.loads(text)
            if call["name"] != "cancel":
                work = answer(call["id"], call["name"], call["arguments"])
                calls[call["id"]] = asyncio.create_task(work)
            elif task := calls.pop(call["id"], None):
                task.cancel()


def _failure(number: int, error: Exception) -> bytes:
    traceback.print_exception(error)
    return _encoded(id=number, error=str(error) or type(error).__name__)


def _encoded(**message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


if __name__ == "__main__":
    main(sys.argv[1])
