"""The reward for code that passes a row's tests."""

import ast
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from strop.data.conversation import Conversation
from strop.errors import StropError
from strop.ranks.variables import usable_cores
from strop.rl.episode import Episode
from strop.rl.rewards.built_in import BuiltIn, final_answer, last_block, setting
from strop.rl.rewards.deadline import outcome_of

_COLUMNS = "tests", "test", "test_list"
_RUNNER = Path(__file__).with_name("code_runner.py")
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom
# The trainer's variables stay out, as they hold tokens. Thread pools would use up the memory limit.
_VARIABLES = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"}


class CodeTests(BuiltIn):
    def expected(self, row: Conversation) -> list[dict[str, str]]:
        """A case has `tests` to run after the code, or an `input` and its `output`."""
        tests: Any = next(filter(None, map(row.cells.get, _COLUMNS)), None)
        parts = tests if isinstance(tests, list) else [tests]
        if all(isinstance(part, str) for part in parts):
            return [{"tests": _program("\n".join(parts), setting(row, "entry_point", None))}]
        if all(map(_is_example, parts)):
            return [{"input": part["input"], "output": part["output"]} for part in parts]
        raise StropError(
            "code_tests needs a column 'tests' with Python code, or with a list of objects that "
            f"have text as 'input' and 'output', not {tests!r:.60}."
        )

    def outcomes(self, pairs: list[tuple[Conversation, Episode]]) -> Iterable[Any]:
        with ThreadPoolExecutor(self.options.code_workers or usable_cores()) as pool:
            return list(pool.map(outcome_of, [partial(self, *pair) for pair in pairs]))

    def __call__(self, row: Conversation, episode: Episode) -> float:
        job = {
            "code": last_block(final_answer(episode), "python", "python3", "py"),
            "cases": self.expected(row),
            "seconds": self.options.code_timeout,
            "memory": self.options.code_memory_mb * 2**20,
        }
        inherited = {
            n: os.environ[n] for n in ("PATH", "LD_LIBRARY_PATH", "TMPDIR") if n in os.environ
        }
        with subprocess.Popen(
            [sys.executable, "-P", _RUNNER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=inherited | _VARIABLES,
            start_new_session=True,  # Ctrl-C should not turn into failed tests
            text=True,
        ) as runner:
            assert runner.stdin and runner.stdout
            with suppress(BrokenPipeError):
                print(json.dumps(job), file=runner.stdin, flush=True)
            report = runner.stdout.read().strip()  # stdin stays open: its end means that we died
        if runner.returncode > 0:
            raise StropError(f"the tests could not be started: {report[-200:]}")
        return float(report.endswith("passed"))


def _is_example(part: Any) -> bool:
    return isinstance(part, dict) and all(isinstance(part.get(k), str) for k in ("input", "output"))


def _only_defines(node: ast.stmt) -> bool:
    """A docstring and a constant, such as HumanEval's METADATA, test nothing either."""
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr):
        return not any(isinstance(part, ast.Call) for part in ast.walk(node))
    return isinstance(node, _DEFINITIONS)


def _program(tests: str, entry_point: Any) -> str:
    """Adds the calls that tests in pytest's and HumanEval's style leave to their harness."""
    try:
        body = ast.parse(tests).body
    except (SyntaxError, ValueError) as error:
        raise StropError(f"the tests are not Python: {error}.") from None
    functions = [node for node in body if isinstance(node, ast.FunctionDef)]
    calls = [f"{f.name}()" for f in functions if f.name.startswith("test") and not f.args.args]
    if entry_point and any(function.name == "check" for function in functions):
        calls.append(f"check({entry_point})")
    runs_nothing = not calls and all(map(_only_defines, body))
    if runs_nothing or "TestCase)" in tests:
        raise StropError(
            "the tests would not run. Write asserts, functions named test_* without parameters, "
            "or check(candidate) with a column 'entry_point'."
        )
    return "\n".join([tests, *calls])
