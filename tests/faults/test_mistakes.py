"""Users' mistakes end in a message on every command. `refusal` raises any traceback."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from faults import jobs
from faults.victims import in_child, refusal
from strop.cli import COMMANDS, main
from strop.runs.folder import Run

WRONG_PATHS = "file", "file/below", "folder.jsonl", "loop", "/absent/path", "a" * 300
CONFIGS = (
    *("a: [", "- a", "\t", "? [a]\n: b", "---\n---", "1: 2", "self: 1", "seed: 2020-13-45"),
    *("a: !!bool x", "a: !!timestamp x", "a: !!set 3", "a: !!python/object:os.x {}"),
    *('model: "a\\0b"', 'system: "\\ud800"', "model: {a: b}", "model: &a [*a]", "\0"),
)
REWARDS = {
    "def f(:": "SyntaxError",
    "raise SystemExit(3)": "SystemExit",
    "f = 3": "reward.py",
    "def f(completions): raise KeyError(1)": "KeyError",
    "def f(completions): exit()": "SystemExit",
    "def f(completions): return ['a'] * len(completions)": "'a'",
    "def f(unknown): pass": "unknown",
}


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").write_bytes(bytes(range(256)))
    Path("folder.jsonl").mkdir()
    Path("loop").symlink_to("loop")


def each_command(model, rows, out):
    yield from (job(model, rows, out) for job in (jobs.train, jobs.infer, jobs.evaluate))
    yield from (jobs.export(model, out, kind) for kind in ("hf", "gguf"))


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_bad_configs(command):
    for text in CONFIGS:
        Path("bad.yaml").write_text(text)
        assert refusal(command, "bad.yaml").startswith("strop: ")
    for path in WRONG_PATHS:
        assert path in refusal(command, path)


@pytest.mark.slow
def test_wrong_paths(llama, rows):
    for path in WRONG_PATHS:
        model, named = f"./{path}", path[:20]
        commands = [
            *each_command(model, rows, Path("out")),
            *(job(llama, path, Path("out")) for job in (jobs.train, jobs.infer, jobs.evaluate)),
            *([*words, "--adapter", model] for words in each_command(llama, rows, Path("out"))),
            *([*w, "--chat_template", path] for w in each_command(llama, rows, Path("out"))),
            ["data", "--model", model, "--dataset", rows],
            ["data", "--model", llama, "--dataset", path],
            ["chat", "--model", model],
        ]
        for words in commands:
            assert named in refusal(*words), words
    for path in "file", "file/below", "loop", "a" * 300:
        for words in each_command(llama, rows, Path(path)):
            assert path[:20] in refusal(*words), words


@pytest.mark.slow
def test_bad_values(llama, rows):
    for words in each_command(llama, rows, Path("out")):
        assert "system is not UTF-8" in refusal(*words, "--system", "caf\udce9")
        assert "too deeply nested" in refusal(*words, "--chat_template_kwargs", "[" * 10**5)
    assert "output_dir is not UTF-8" in refusal(*jobs.export(llama, "caf\udce9"))
    huge = "--kv_cache_tokens", 10**15
    assert "Lower kv_cache_tokens" in refusal(*jobs.infer(llama, rows, Path("out")), *huge)


@pytest.mark.slow
@pytest.mark.parametrize(("code", "named"), REWARDS.items())
def test_broken_rewards(llama, rows, code, named):
    Path("reward.py").write_text(code)
    training = jobs.train(llama, rows, "run", "grpo")[:-1]
    assert named in refusal(*training, "reward.py:f")
    assert named in refusal(*jobs.evaluate(llama, rows, "out"), "--reward_funcs", "reward.py:f")


@pytest.mark.parametrize("command", ["serve", "rollout"])
def test_a_port_in_use(llama, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = refusal(command, "--model", llama, "--port", taken.getsockname()[1])
    assert "is in use. Choose another with --port." in said


def writing_to(target, descriptor, *words):
    """The command's status, with a stream that goes to a file or, without one, to a closed pipe."""
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(os.open(target, os.O_WRONLY) if target else writer, descriptor)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # the old one remembers that it could seek
    return main(list(map(str, words)))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "rollout"])
def test_a_server_with_a_wrong_model(command):
    ended = in_child(writing_to, os.devnull, 1, command, "--model", "./folder.jsonl", "--port", 0)
    assert (ended.result, "Traceback" in ended.output) == (2, False)
    assert "is not a model" in ended.output


@pytest.mark.slow
def test_output_that_nobody_reads_or_that_does_not_fit(llama, rows):
    data = "data", "--model", llama, "--dataset", rows, "--json"
    assert in_child(writing_to, None, 1, *data) == (0, 0, "")
    ended = in_child(writing_to, "/dev/full", 1, *data)
    assert (ended.result, ended.output.count("\n")) == (2, 1)
    assert "No space left on device" in ended.output


@pytest.mark.slow
def test_python_has_nothing_left_to_complain_of_at_its_exit():
    command = [sys.executable, "-m", "strop", "--version"]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, env=buffered) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_messages(llama, rows):
    assert in_child(writing_to, None, 2, *jobs.train(llama, rows, "run")).result == 0
    assert Run(Path("run")).status["state"] == "finished"
