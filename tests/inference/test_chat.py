import io
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

import strop
from strop.cli import main
from strop.engine import BuiltinEngine
from support import chat


@pytest.fixture
def talk(llama, monkeypatch, capsys):
    """Gives the exit code, what was printed, and the messages of each answered prompt."""
    prompts, start = [], BuiltinEngine._start

    def watched(engine, groups):
        text = engine.renderer.decode(groups[0][0].token_ids, special=True)
        prompts.append(re.findall(r"<\|start\|>\w+\n(.*?)<\|end\|>", text, re.DOTALL))
        start(engine, groups)

    monkeypatch.setattr(BuiltinEngine, "_start", watched)

    def talk(typed, *flags, command=("chat", "--model", llama)):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        code = main([*command, "--dtype", "float32", "--max_new_tokens", "8", *flags])
        return code, capsys.readouterr(), prompts

    return talk


def test_answers_follow_the_history_and_the_system_prompt(talk, llama):
    code, shown, _ = talk("Hi\n\nMore\n", "--system", "Be brief.", "--regex", "[a-z]{5}")
    first, second = shown.out.splitlines()
    engine = strop.load(llama, dtype="float32", system="Be brief.")
    expected = engine.generate(
        [chat("Hi"), chat("Hi", first, "More")], temperature=0, regex="[a-z]{5}"
    )
    assert (code, [first, second]) == (0, [group[0].text for group in expected])


def test_commands(talk):
    typed = 'a\nb\n/undo\n/retry\nclear\n/undo\n/etc c\n/system S\n"""\nd\n\ne\n"""\nexit\nf\n'
    _, shown, prompts = talk(typed, "--regex", "ok")
    assert prompts == [["a"], ["a", "ok", "b"], ["a"], ["/etc c"], ["S", "d\n\ne"]]
    assert shown.out == "ok\n" * 5


def test_infer_without_a_dataset_chats_and_takes_llama_factorys_config(talk, llama, tmp_path):
    config = tmp_path / "inference.yaml"
    config.write_text(
        f"model_name_or_path: {llama}\ntemplate: llama3\ninfer_backend: huggingface\n"
    )
    for command in ("infer", "chat"):
        code, shown, _ = talk("Hi\n", "--regex", "ok", command=(command, str(config)))
        assert (code, shown.out) == (0, "ok\n")


def test_a_full_context_is_announced(talk):
    long = [letter * 200 for letter in "abc"]
    code, shown, prompts = talk("\n".join([*long, "x" * 600, "d"]), "--regex", "ok")
    assert prompts[2:] == [[long[1], "ok", long[2]], [long[1], "ok", long[2], "ok", "d"]]
    assert shown.err.count("forgetting the oldest exchange") == 1
    assert "It was not sent" in shown.err
    assert code == 2


def test_model_text_cannot_drive_the_terminal(talk):
    _, shown, _ = talk("Hi\n", "--regex", "\x1b\\[2J\r好")
    assert shown.out == "\\x1b[2J\\r好\n"


def test_ctrl_c_stops_an_answer_and_not_the_chat(talk, monkeypatch):
    steps, step = [], BuiltinEngine._step

    def interrupted(engine):
        steps.append(step(engine))
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(BuiltinEngine, "_step", interrupted)
    code, shown, prompts = talk("a\nb\n", "--regex", "[a-z]{7}")
    first, second = shown.out.splitlines()
    assert (code, len(first), len(second)) == (0, 3, 7)
    assert prompts[1] == ["a", first, "b"]
    assert "Stopped" in shown.err


@pytest.mark.slow
def test_in_a_terminal(roomy):
    ours, theirs = pty.openpty()

    def wait_for(text):
        seen = b""
        while text not in seen:
            seen += os.read(ours, 4096)

    command = [sys.executable, "-m", "strop", "chat", "--model", roomy, "--dtype", "float32"]
    command += ["--regex", "[a-z]{8000}", "--max_new_tokens", "8000"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as job:
        os.close(theirs)
        try:
            wait_for(b">>> ")
            os.write(ours, b"Hi\n")
            seen = b""
            while len(seen) < 50:  # the answer is streamed
                seen += os.read(ours, 4096)
            job.send_signal(signal.SIGINT)
            wait_for(b"(Stopped.)")
            os.write(ours, b"/exit\n")
            assert job.wait(60) == 0
        finally:
            job.kill()
            os.close(ours)
