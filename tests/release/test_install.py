"""Strop as users get it: built, in a new environment, outside the checkout."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib.metadata import packages_distributions, version
from pathlib import Path

import httpx
import pytest

from docs.pages import ROOT, server
from support import chat, sums, write_rows

pytestmark = pytest.mark.slow

PIP = "-m", "pip", "--quiet"


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """What a commit of the checkout would hold, in a repository of its own."""
    folder = tmp_path_factory.mktemp("source")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in ["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message", "All"]:
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def wheel_of(address):
        folder = tmp_path_factory.mktemp("wheel")
        run(sys.executable, *PIP, "wheel", "--no-deps", "--wheel-dir", folder, address)
        return next(folder.glob("*.whl"))

    return wheel_of


@pytest.fixture(scope="module")
def wheel(source, build):
    return build(source)


def test_the_wheel_and_the_git_url_give_all_of_the_package(source, wheel, build):
    files = files_of(wheel)
    assert files == files_of(build(f"git+{source.as_uri()}"))
    paths = [path for path in (source / "src/strop").rglob("*") if path.is_file()]
    assert {path.relative_to(source / "src").as_posix() for path in paths} == {
        name for name in files if ".dist-info/" not in name
    }


def test_all_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [found for name, found in project["optional-dependencies"].items() if name != "dev"]
    lines = [line for group in (project["dependencies"], *extras) for line in group]
    declared = {re.match(r"[\w-]+", line)[0] for line in lines}
    declared |= {"strop", "pydantic-core"}  # pydantic pins its own core
    imported = set()
    for path in (ROOT / "src/strop").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
                imported |= {name.partition(".")[0] for name in names}
    owners = packages_distributions()
    undeclared = [
        module
        for module in imported - sys.stdlib_module_names
        if declared.isdisjoint(
            n.lower().replace("_", "-") for n in [module, *owners.get(module, [])]
        )
    ]
    assert undeclared == []


def test_installed_it_trains_serves_and_opens_its_ui(wheel, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "PYTHONPATH", "NUMBA_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    venv.create("env", with_pip=True)
    python = tmp_path / "env/bin/python"
    run(python, *PIP, "install", f"torch=={version('torch').partition('+')[0]}")
    run(python, *PIP, "install", wheel)

    # As in a system-wide install, kernels can't be cached beside their source. Root has to give up
    # its right to write anyway.
    (package,) = Path("env").glob("lib/*/site-packages/strop")
    run("chmod", "-R", "a-w", package)
    powerless = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    strop = [*powerless, tmp_path / "env/bin/strop"]
    variables = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}

    assert run(*strop, "--version").split() == wheel.name.split("-")[:2]
    data = "--dataset", write_rows(tmp_path / "sums.jsonl", sums(4))
    train = *strop, "train", "--model", llama, *data, "--dtype", "float32", "--output_dir", "run"
    rl = "--stage", "grpo", "--reward_funcs", "accuracy", "regex", "--reward_regex", "[a-z]"
    run(*train, *rl, "--max_completion_length", "4", env=variables)
    assert json.loads(Path("run/metrics.jsonl").read_bytes())["grad_norm"] > 0
    cached = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}
    assert cached and not list(package.rglob("*.nbc"))

    serve = ["serve", "--model", "run", "--dtype", "float32", "--port", "0"]
    with server(strop, serve, env=variables) as url:
        asked = {"messages": chat("Hi"), "max_tokens": 4, "ignore_eos": True}
        reply = httpx.post(f"{url}/v1/chat/completions", json=asked, trust_env=False, timeout=120)
        assert reply.json()["usage"]["completion_tokens"] == 4
    assert {path: path.stat().st_mtime_ns for path in cached} == cached

    refusal = subprocess.run([*strop, "ui"], capture_output=True, text=True, timeout=120)
    assert refusal.returncode == 2
    assert "pip install '.[ui]'" in refusal.stderr
    run(python, *PIP, "install", f"{wheel}[ui]")
    with server(strop, ["ui", "--port", "0"], env=variables) as url:
        page = httpx.get(url, trust_env=False, timeout=120)
        assert page.status_code == 200 and "learning_rate" in page.text
