"""Runs work in a process that may be killed or confined, without importing torch each time."""

import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from strop.cli import main

PATIENCE = 900  # seconds
# The parent only imports: OpenMP's threads, once started, don't survive a fork.
_PROCESSES = multiprocessing.get_context("forkserver")
_IMPORTS = """
    strop strop.cli strop.training.assembly strop.kernels.cpu strop.inference.batch
    strop.inference.evaluation strop.inference.export strop.engine.builtin strop.server.launch peft
    transformers.models.llama.modeling_llama matplotlib.figure pyarrow.parquet pytest hypothesis
    bitsandbytes
"""


class Ending(NamedTuple):
    status: int
    result: Any
    output: str


def in_child(function, *arguments):
    """`function` is at the top level of a file in this folder."""
    _PROCESSES.set_forkserver_preload(_IMPORTS.split())
    name = Path(function.__code__.co_filename).stem, function.__name__
    with tempfile.TemporaryDirectory() as folder:
        output, result = Path(folder, "output"), Path(folder, "result")
        child = _PROCESSES.Process(target=_run, args=(*name, arguments, output, result))
        child.start()
        try:
            child.join(PATIENCE)
        finally:
            child.kill()
            child.join()
        found = pickle.loads(result.read_bytes()) if result.exists() else None
        return Ending(child.exitcode, found, output.read_text())


def passes_in_child(function, *arguments):
    ending = in_child(function, *arguments)
    assert ending.status == 0, ending.output
    return ending.result


def _run(module, name, arguments, output, result):
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        found = getattr(importlib.import_module(f"faults.{module}"), name)(*arguments)
    except BaseException:
        traceback.print_exc()
        sys.exit(1)
    result.write_bytes(pickle.dumps(found))


def strop(*words):
    """The command's status and messages. What would be a traceback is raised."""
    with redirect_stderr(StringIO()) as said:
        status = main(list(map(str, words)))
    assert "Traceback" not in said.getvalue()
    return status, said.getvalue()


def succeeds(*words):
    status, said = strop(*words)
    assert status == 0, said
    return said


def refusal(*words):
    status, said = strop(*words)
    assert status == 2, said
    return said
