"""Rewards through the Scorer: signatures, weights, errors, deadlines and the built-ins."""

import asyncio
import json
import math
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from strop import StropError
from strop.rl import scoring
from strop.rl.episode import Episode
from strop.rl.reward_functions import find_callable, load_reward_functions
from strop.rl.rewards import deadline, event_loop
from strop.rl.scoring import Scorer
from support import chat, prepare, sums, train_options

SHORT = 0.8  # a deadline in seconds, which quick calls meet even on a busy machine


@pytest.fixture(scope="module")
def build(llama):
    """A scorer, and a function that scores a group of completions for each of the first rows."""
    two_sums = prepare(llama, sums(2), stage="grpo")[0]

    def build(*specs, rows=None, **settings):
        data = prepare(llama, rows, stage="grpo")[0] if rows else two_sums
        settings = {"stage": "grpo", "reward_funcs": specs, "num_generations": 2} | settings
        options = train_options(llama, **settings)
        functions = load_reward_functions(options.reward_funcs, options)
        scorer = Scorer(functions, data.columns, options, options.reward_weights).checked(data)

        def score(*groups):
            episodes = [[Episode(e) if isinstance(e, str) else e for e in g] for g in groups]
            return scorer.score([e.conversation for e in data.train][: len(groups)], episodes)

        return scorer, score

    return build


@pytest.fixture
def score(build):
    return lambda *specs, **settings: build(*specs, **settings)[1]("ab", "cd")


@pytest.fixture
def grade(build):
    """One built-in's rewards for some completions of one row."""

    def grade(name, completions, cells=None, **settings):
        rows = cells and [{"question": "Q"} | cells]
        return build(name, rows=rows, **settings)[1](completions).totals

    return grade


def giving(**values):
    return lambda completions: [values.get(text, 0) for text in completions]


def test_none_never_becomes_zero(score):
    scores = score(giving(a=1, b=None, c=3, d=math.nan), giving(a=None, b=None, c=10, d=20))
    assert scores.totals == [1, None, 13, None]
    means = {"reward": 7, "reward/<lambda>": 2, "reward/<lambda>_2": 15, "timed_out": 0}
    assert scores.means() == means


def test_weights_and_judges(build):
    scorer, score = build(giving(a=1, b=2), giving(a=4), giving(b=None), reward_weights=[2, -1, 0])
    scorer.add("model", lambda rows, episodes: [10 * row.row for row in rows])
    scores = score("ab", "c")
    assert scores.totals == [-2, 4, 10]
    assert scores.by_function["<lambda>"] == [1, 2, 0]
    assert scorer.names == list(scores.by_function)
    with pytest.raises(ValueError, match="1 reward_funcs, but 2 reward_weights"):
        build("format", reward_weights=[1, 2])


def test_held_out_rows_alone(llama):
    data, options = prepare(llama, sums(2), stage="grpo")[0], train_options(llama)
    held_out, tried = replace(data, train=[], validation=data.train), []
    Scorer({"spy": lambda answer: tried.append(answer) or [0]}, held_out.columns, options).checked(
        held_out
    )
    assert tried == [["0"]]
    scorer = Scorer({}, held_out.columns, options)
    scorer.add("environment", lambda rows, episodes: [e.reward for e in episodes])
    groups = [[Episode(reward=2), Episode()]]
    assert scorer.score([data.train[0].conversation], groups).totals == [2, None]


def test_a_reward_that_edits_its_arguments_harms_no_other(score):
    def vandal(completions, solution):
        completions.reverse()
        solution.clear()
        return [0] * len(completions)

    assert score(
        vandal, lambda completions, solution: [c == "a" and solution[0] == "0" for c in completions]
    ).totals == [1, 0, 0, 0]


async def fails_on_d(completions):
    return [1 / (c != "d") for c in completions]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1 / (c != "d") for c in completions], "row 1 .* 'd'. with ZeroDiv"),
        (fails_on_d, "row 1 .completion 'd'. with ZeroDivision"),
        (lambda solution_str: solution_str == "c" and sys.exit(3), "row 1 .* 'c'. with SystemExit"),
        (lambda solution_str: {"acc": 1}, "returned {'acc': 1} for row 0"),
        (lambda: [1.0, 1.0], "a list of 4 numbers"),
        (giving(c="1"), "returned '1' for row 1"),
        (giving(a=math.inf), "not a finite number"),
    ],
)
def test_rewards_that_fail(score, function, message):
    with pytest.raises(StropError, match=message):
        score(function)


@pytest.mark.parametrize(
    ("spec", "cells", "message"),
    [
        (lambda: 1.0, {}, "a list of 2 numbers"),
        (lambda **columns: columns["gold"], {}, "row 0 .* with KeyError"),
        (lambda completions, gold: [], {}, "'gold'.*It can take: question, answer"),
        ("acuracy", {}, "Did you mean 'accuracy'"),
        ("absent.py:reward", {}, "no Python file"),
        (f"{__file__}:scoer", {}, "Did you mean 'score'"),
        ("accuracy", {"answer": None}, "row 1: accuracy needs"),
        ("exact_match", {"answer": None}, "row 1: exact_match needs"),
        ("regex", {"regex": None}, "row 1: regex needs a pattern"),
        ("regex", {"regex": "("}, "row 1: .* no regular expression"),
        ("json_schema", {"json_schema": '{"type": "list"}'}, "row 1: .* no JSON schema"),
        ("length", {"target_length": "long"}, "row 1: .* number of tokens"),
        ("code_tests", {"tests": None}, "row 1: code_tests needs"),
        ("code_tests", {"tests": "assert ("}, "row 1: the tests are not Python"),
        ("code_tests", {"tests": "def check(f): assert f()"}, "row 1: the tests would not run"),
        ("code_tests", {"tests": "'Doc'\nMETA = {}\ndef check(f): assert f()"}, "would not run"),
    ],
)
def test_mistakes_that_show_before_training(build, spec, cells, message):
    row = {"question": "Q", "answer": "1", "regex": "a", "json_schema": "{}", "tests": "assert 1"}
    with pytest.raises(StropError, match=message):
        build(spec, rows=[row, row | cells])


def test_verls_signature(build):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": solution_str == ground_truth, "n": extra_info["n"], "from": data_source}

    row = {"prompt": chat("Q"), "data_source": "s", "extra_info": {"n": 3}, "solution": "working"}
    scores = build(compute_score, rows=[row | {"reward_model": {"ground_truth": "7"}}])[1]("78")
    assert scores.totals == [1, 0]
    assert scores.extra_columns == {"n": [3, 3], "from": ["s", "s"]}
    assert scores.means()["logged/n"] == 3


PLUGIN = """
from swift.rewards import ORM, AsyncORM, orms
class Long(ORM):
    def __call__(self, completions, **kwargs):
        assert [m[-1]["content"] for m in kwargs["messages"]] == completions
        return [len(text) / self.args.max_completion_length for text in completions]
class Turns(AsyncORM):
    async def __call__(self, completions, messages, **kwargs):
        return [len(turns) for turns in messages]
async def upper(completions, **kwargs):
    return [text.isupper() for text in completions]
orms.update(long=Long, turns=Turns, upper=upper)
"""


def test_swifts_signature(build, tmp_path):
    (file := tmp_path / "plugin.py").write_text(PLUGIN)
    specs = [f"{file}:{name}" for name in ("long", "turns", "upper", "Long")]
    score = build(*specs, rows=[{"messages": chat("Q", "gold")}], max_completion_length=4)[1]
    assert score(["AB"]).by_function == {"long": [0.5], "turns": [2], "upper": [1], "Long": [0.5]}
    modules = {}
    assert find_callable(specs[0], modules) is find_callable(specs[3], modules)


def test_an_episodes_turns_are_its_completion(build):
    turns, seen = [*chat("?", "first", "5", "0")[1:], {"role": "tool", "content": "9"}], []

    def spy(completions, messages):
        seen[:] = completions[0], messages[0][1:]
        return [0] * len(completions)

    assert build(spy, "accuracy")[1]([Episode("0", messages=turns)]).totals == [1]
    assert seen == [turns, turns]


def test_async_rewards_wait_together_on_one_loop(build):
    everyone, loops = asyncio.Barrier(5), set()

    async def meet(is_trial):
        loops.add(asyncio.get_running_loop())
        return is_trial or await everyone.wait()

    async def batch(completions):
        await meet(completions[0] == "0")
        return [1] * len(completions)

    async def single(solution_str):
        await meet(solution_str == "0")
        return 2

    async def in_a_notebook():
        return build(batch, single, lambda completions: batch(["0"] * len(completions)))[1](
            "ab", "cd"
        )

    assert asyncio.run(in_a_notebook()).totals == [4] * 4
    assert len(loops) == 1


def spin():
    while True:
        try:
            sum(range(100))
        except Exception:
            continue


def read_a_silent_socket():
    one, other = socket.socketpair()
    with one, other:
        one.recv(1)


def cancel_alarms_and_sleep():
    signal.alarm(0)
    time.sleep(600)


def swallow_it():
    try:
        time.sleep(600)
    except BaseException:
        return


def backtrack():
    re.match(r"(a+)+$", "a" * 80 + "b")


@pytest.mark.parametrize(
    "hang", [spin, read_a_silent_socket, cancel_alarms_and_sleep, swallow_it, backtrack]
)
def test_what_the_deadline_stops(hang):
    threads = set(threading.enumerate())
    assert isinstance(deadline.outcome_within(0.05, hang), deadline.Overdue)
    assert set(threading.enumerate()) <= threads
    assert signal.getitimer(signal.ITIMER_VIRTUAL)[0] == 0


@pytest.mark.parametrize(
    "slow",
    [lambda: time.sleep(5), lambda: re.match(r"(a+)+$", "a" * 28 + "b")],
    ids=["waiting", "backtracking"],
)
def test_an_overdue_call_does_not_run_to_its_end(slow):
    started = time.monotonic()
    assert isinstance(deadline.outcome_within(0.05, slow), deadline.Overdue)
    assert time.monotonic() - started < 3


def test_off_the_main_thread_a_loop_is_stopped_and_a_wait_is_left_behind():
    threads, release = [], threading.Event()

    def hang(how):
        threads.append(threading.current_thread())
        how()

    with ThreadPoolExecutor(1) as pool:
        for call in lambda: hang(spin), lambda: hang(release.wait):
            outcome = pool.submit(deadline.outcome_within, 0.1, call).result()
            assert isinstance(outcome, deadline.Overdue)
        assert pool.submit(deadline.outcome_within, 60, lambda: 5).result() == 5
    release.set()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def sleeps_on_c(completions, log_extra):
    log_extra("seen", completions)
    time.sleep(600 * ("c" in completions))
    return [len(completions)] * len(completions)


async def awaits_on_c(completions, log_extra):
    log_extra("seen", completions)
    await asyncio.sleep(600 * ("c" in completions))
    return [len(completions)] * len(completions)


@pytest.mark.parametrize("function", [sleeps_on_c, awaits_on_c])
def test_only_the_completion_that_hangs_is_left_out(score, function):
    scores = score(function, reward_timeout=SHORT)
    assert scores.totals == [2, 2, None, 1]  # the first group was scored whole
    assert scores.extra_columns == {"seen": ["a", "b", None, "d"]}
    assert scores.means()["timed_out"] == 1


def test_an_async_reward_that_blocks_costs_no_other_its_score(monkeypatch):
    async def blocks():
        spin()

    monkeypatch.setattr(event_loop, "SECONDS_TO_CLEAN_UP", 0.1)
    stuck, fine = event_loop.outcomes_within(SHORT, [blocks, lambda: asyncio.sleep(0, 5)])
    assert isinstance(stuck, deadline.Overdue)
    assert fine == 5


def test_a_reward_that_is_too_slow_for_a_whole_generation(score, capsys):
    def slow(completions):
        if len(completions) > 2:
            raise deadline.Overdue
        return [1, 1]

    assert score(slow).totals == [1] * 4
    assert "raise reward_timeout" in capsys.readouterr().err


def test_a_reward_that_keeps_hanging_ends_the_run(build):
    def judge(solution_str):
        if solution_str == "c":
            raise deadline.Overdue
        return 1

    score = build(judge, "format")[1]
    for text in "ccacc":
        assert score(text).totals == [None if text == "c" else 1]
    with pytest.raises(StropError, match=r"judge keeps hanging.*3 generations.*row 0.*'c'"):
        score("c")
    assert [score("caa").timed_out for _ in range(4)] == [{0}] * 4
    with pytest.raises(StropError, match="32 completions in a row"):
        score("c" * scoring.HANGING_COMPLETIONS)


def test_a_built_in_that_backtracks_is_stopped_off_the_main_thread(build):
    score = build("regex", reward_regex="^(a+)+$", reward_timeout=SHORT)[1]
    with ThreadPoolExecutor(1) as pool:
        scores = pool.submit(score, ["b", "a" * 80 + "b", "aa"]).result()
    assert (scores.totals, scores.timed_out) == ([0, None, 1], {1})


def test_format_and_exact_match(grade):
    good = "<think>\nHm.</think>\n<answer>4</answer>"
    assert grade("format", [good, good + "!", good * 2, "<answer>4</answer>"]) == [1, 0, 0, 0]
    texts = [" Paris\n", "<think>Rome?</think>Lutetia", "paris", "Paris."]
    assert grade("exact_match", texts, {"solution": ["Paris", "Lutetia"]}) == [1, 1, 0, 0]


def test_a_rows_setting_wins_over_the_option(grade):
    assert grade("regex", ["a\nb!", "x"], {"regex": "a.b"}, reward_regex="x") == [1, 0]


def test_json_schema(grade):
    schema = {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]}
    good = ['{"n": 1}', 'Here:\n```json\n{"n": 2}\n```\nDone.']
    bad = ['{"n": "1"}', '{"n": NaN}', '{"n": 1} and', "[" * 10**5, ""]
    assert grade("json_schema", good + bad, reward_json_schema=schema) == [1, 1] + [0] * 5


def test_penalties(grade):
    sized = [Episode(token_ids=[5] * n) for n in (2, 8, 9, 10, 12)]
    assert grade("soft_overlong", sized, max_completion_length=10) == [0, 0, -0.5, -1, -1]
    assert grade("soft_overlong", sized[:2], soft_max_length=9, soft_cache_length=4) == [0, -0.75]
    turns = Episode(token_ids=[5] * 9, spans=[(0, 1), (7, 9)])
    assert grade("length", [sized[0], turns], max_completion_length=10) == [-0.2, -0.3]
    assert grade("length", sized[:2], {"target_length": 8}, max_completion_length=10) == [-0.6, 0]
    assert grade("repetition", ["", "a b c d", "A b a b a b"]) == [0, 0, -0.5]


ADD = "def add(a, b):\n    return a + b\n"


def test_code_passes_only_if_its_tests_run_to_their_end(grade):
    good = [ADD, f"So:\n```python\n{ADD}if __name__ == '__main__': input()\n```\n```\n3\n```"]
    good += [f"```c++\nint a;\n```\nOr:\n```python title=add.py\n{ADD}```"]
    bad = ["def add(a, b): return 0", "exit(0)", "import os\ndef add(a, b): os._exit(0)", "It is"]
    bad += ["print('passed', flush=True)", ADD + "bytearray(2**31)"]
    assert (
        grade("code_tests", good + bad, {"tests": ["assert add(1, 2) == 3"]}) == [1] * 3 + [0] * 6
    )


@pytest.mark.parametrize(
    "cells",
    [
        {"tests": "def test_add():\n    assert add(1, 2) == 3"},
        {"test": "def check(f):\n    assert f(1, 2) == 3", "entry_point": "add"},
        {"tests": [{"input": "0 0", "output": "0"}, {"input": "1 2\n", "output": "3\n"}]},
    ],
)
def test_kinds_of_tests(grade, cells):
    program = ADD + "if __name__ == '__main__':\n    print(add(*map(int, input().split()))); exit()"
    assert grade("code_tests", [program, program.replace("+", "-")], cells) == [1, 0]


def test_code_that_hangs_fails(build):
    score = build("code_tests", rows=[{"question": "Q", "tests": "pass"}], code_timeout=0.1)[1]
    scores = score(["while True: pass"])
    assert (scores.totals, scores.timed_out) == ([0], set())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the runner")
def test_no_process_outlives_a_trainer_that_dies(tmp_path):
    code = f"""
import os, time
if not os.fork():
    os.setsid()
    os.mkdir({str(tmp_path)!r} + f"/{{os.getppid()}} {{os.getpid()}}")
time.sleep(100)
"""
    job = {"code": code, "cases": [{"tests": ""}], "seconds": 100, "memory": 2**30}
    command = [sys.executable, "-m", "strop.rl.rewards.code_runner"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as runner:
        print(json.dumps(job), file=runner.stdin, flush=True)
        while not (started := list(tmp_path.iterdir())) and runner.poll() is None:
            time.sleep(0.01)
    assert not any(psutil.pid_exists(int(pid)) for pid in started[0].name.split())


def test_annotations_may_name_what_is_not_imported(score, tmp_path):
    (path := tmp_path / "typed.py").write_text(
        "def length(completions: Sequence[str]) -> Scores:\n"
        "    return [len(text) for text in completions]\n"
    )
    assert list(score(f"{path}:length").totals) == [1, 1, 1, 1]
