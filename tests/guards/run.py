"""Takes each guard of the table out of a copy of the source, and checks that its test fails.

Usage: python tests/guards/run.py [TEXT...]     (only faults that hold one of the texts; Linux)
"""

import ctypes
import importlib
import multiprocessing.connection
import os
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib.util import cache_from_source
from pathlib import Path

import psutil
import pytest
from table import GUARDS, ROOT

# Loaded once, before any fork. Strop itself is loaded after each, with its mutation.
SLOW_IMPORTS = "torch", "numba", "transformers.models.llama.modeling_llama", "peft"
# These mean that a mutation no longer fits the code around it, and so prove nothing.
MISFITS = AttributeError, ImportError, NameError, SyntaxError, TypeError
SECONDS_FOR_A_TEST = 300
PR_SET_CHILD_SUBREAPER = 36


class FirstFailure:
    """A pytest plugin."""

    is_caught, cause = False, "pytest could not run it"

    def pytest_exception_interact(self, call):
        error = call.excinfo
        self.is_caught = call.when == "call" and not error.errisinstance(MISFITS)
        self.cause = " ".join(f"{error.typename}: {error.value}".split())[:150]


def run_tests(tests, folder, sender):
    with (folder / "log").open("w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    failure = FirstFailure()
    flags = ["-qx", "-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}"]
    code = pytest.main([*flags, *(f"{ROOT}/tests/{test}" for test in tests)], [failure])
    if code == pytest.ExitCode.OK:
        sender.send(("passes", ""))
    else:
        sender.send(("fails" if failure.is_caught else "is broken", failure.cause))


def outcome(tests, folder):
    """Whether they pass, fail or are broken, and why."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=run_tests, args=(tests, folder, sender)
    )
    child.start()
    try:
        multiprocessing.connection.wait([receiver, child.sentinel], SECONDS_FOR_A_TEST * len(tests))
        return receiver.recv() if receiver.poll() else ("is broken", "it hung or crashed")
    finally:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
        child.join()


@contextmanager
def taken_out(guard, source):
    path = source / "strop" / guard.file
    original = path.read_text(encoding="utf-8")
    if original.count(guard.old) != 1:
        sys.exit(f"{guard.fault}: {guard.file} should hold this once: {guard.old}")

    def write(text):
        path.write_text(text, encoding="utf-8")
        # Bytecode would outlive an edit of equal length within one second.
        Path(cache_from_source(path)).unlink(missing_ok=True)

    write(original.replace(guard.old, guard.new))
    yield
    write(original)


def use_source(source):
    sys.path.insert(0, str(source))
    os.environ["PYTHONPATH"] = str(source)  # for the processes that tests start
    os.environ["HF_MODULES_CACHE"] = str(source.parent / "modules")  # one mutation runs model code
    for name in "strop", *SLOW_IMPORTS:  # Strop sets variables that torch reads as it loads
        importlib.import_module(name)
    for name in [name for name in sys.modules if name.partition(".")[0] == "strop"]:
        del sys.modules[name]


def main(texts):
    guards = [g for g in GUARDS if not texts or any(t.lower() in g.fault.lower() for t in texts)]
    if not guards:
        sys.exit("No fault in the table holds that text.")
    started, missed = time.monotonic(), 0
    # Some mutations leave orphans. This way they stay descendants, and are ended too.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    with tempfile.TemporaryDirectory(prefix="strop-guards-") as name:
        folder = Path(name)
        # The copy keeps modification times, on which Numba's cache depends.
        use_source(source := shutil.copytree(ROOT / "src", folder / "src"))
        if outcome(list(dict.fromkeys(guard.test for guard in guards)), folder)[0] != "passes":
            sys.exit(f"{(folder / 'log').read_text()}\nThe tests must pass without a mutation.")
        print(f"The tests pass without a mutation ({time.monotonic() - started:.0f} s).")
        for guard in guards:
            with taken_out(guard, source):
                verdict, cause = outcome([guard.test], folder)
            missed += verdict != "fails"
            mark = {"fails": "caught", "passes": "SURVIVED", "is broken": "BROKEN"}[verdict]
            print(f"{mark:9}{guard.fault}\n{'':9}{cause or guard.test}", flush=True)
    print(f"Caught {len(guards) - missed} of {len(guards)} in {time.monotonic() - started:.0f} s.")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
