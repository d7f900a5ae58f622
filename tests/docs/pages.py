"""Reads the docs, and follows a page as its reader would.

- `sh` and `python` blocks run in order, in a folder that has `examples/`. A page's Python
  blocks share their names. `diff` blocks change a copy of the source, before all else.
- A block whose first line is a comment with only a file's name is saved as that file.
- A block after `<!-- not run: WHY -->` is skipped, and so are commands that install. Its `strop`
  commands are still parsed.
- A server runs until the page ends or starts another. It gets a free port, which
  replaces 8000 in the text.
"""

import io
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from isolation import isolated
from rollout_servers import until
from strop.cli import main

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
FENCED = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
INSTALLS = re.compile(r"(make|pip install|python3 -m venv|\. \.venv/bin/activate)\b")
READY = {"serve": "Serving ", "rollout": "Serving rollouts", "ui": "The web UI is at"}


class Block(NamedTuple):
    language: str
    text: str
    is_run: bool

    @property
    def file(self):
        named = re.match(r"# ([\w/]+\.(?:py|yaml))\n", self.text)
        return named and Path(named[1])

    @property
    def commands(self):
        is_shell = self.language in ("sh", "bash")
        lines = self.text.replace("\\\n", "").splitlines() if is_shell else []
        return [line for line in lines if shlex.split(line, comments=True)]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks_of(page):
    found = FENCED.findall(page.read_text(encoding="utf-8"))
    return [Block(language, text, not is_skipped) for is_skipped, language, text in found]


def strop_arguments(command):
    """What follows `strop`, wherever in the command that is. None for another program's."""
    words = shlex.split(command, comments=True)
    if "strop" not in words:
        return None
    return [word for word in words[words.index("strop") + 1 :] if word not in ("--", "&")]


def follow(page, folder):
    """Raises at the first command that fails."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    names = {"__name__": "__main__"}
    with chdir(folder), patch("sys.path", [str(folder), *sys.path]), ExitStack() as servers:
        for block in (block for block in blocks_of(page) if block.is_run):
            block = block._replace(text=re.sub(r"\b8000\b", port, block.text))
            if block.file:
                block.file.write_text(block.text, encoding="utf-8")
            elif block.language == "python":
                exec(compile(block.text, name_of(page), "exec"), names)
            for command in block.commands:
                _run(command, port, servers)


def change_source(page, folder):
    """Writes the page's files, and applies its diffs. Each hunk has to fit exactly one place."""
    for block in blocks_of(page):
        if block.file:
            (folder / block.file).write_text(block.text, encoding="utf-8")
        for part in re.split(r"(?m)^--- ", block.text)[1:] if block.language == "diff" else ():
            name, hunks = part.split("\n", 1)
            text = (folder / name).read_text(encoding="utf-8")
            for lines in map(str.splitlines, hunks.split("@@\n")):
                old, new = ("\n".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
                assert text.count(old) == 1, f"{name} should have this once:\n{old}"
                text = text.replace(old, new)
            (folder / name).write_text(text, encoding="utf-8")


def _run(command, port, servers):
    print(f"$ {command}", flush=True)
    program, *arguments = shlex.split(command, comments=True)
    if INSTALLS.match(command):
        return
    if program == "echo" and arguments[1:3] == ["|", "strop"]:
        with patch("sys.stdin", io.StringIO(f"{arguments[0]}\n")):
            assert main(arguments[3:]) == 0, command
    elif program != "strop":
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        shell = ["bash", "-o", "pipefail", "-c", command]
        shell = isolated(shell) if program == "torchrun" else shell  # it listens everywhere
        subprocess.run(shell, check=True, env=os.environ | {"PATH": path})
    elif arguments[0] in READY:
        servers.close()
        servers.enter_context(server([sys.executable, "-m", "strop"], [*arguments, "--port", port]))
    else:  # in this process, since a new one spends seconds on imports
        assert main(arguments) == 0, command


@contextmanager
def server(program, arguments, **settings):
    """Gives its address once it is ready. It has to last, and to end cleanly."""
    log = Path(f"{arguments[0]}.log")
    with log.open("w") as output:
        process = subprocess.Popen([*program, *arguments], stdout=output, stderr=output, **settings)
    try:
        until(lambda: process.poll() is not None or READY[arguments[0]] in log.read_text())
        assert process.poll() is None, log.read_text()
        yield re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
        process.terminate()
        assert process.wait(60) == 0, log.read_text()
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":  # with the real model: PYTHONPATH=tests python -m docs.pages PAGE ...
    for argument in sys.argv[1:]:
        follow(ROOT / argument, Path.cwd())
