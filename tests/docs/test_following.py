"""The docs' commands, run as they are written. A tiny random model has the hub model's name."""

import functools
import os
import shutil
import subprocess
import sys

import pytest

from docs.pages import PAGES, ROOT, blocks_of, change_source, follow, name_of
from strop.runs.folder import Run
from support import SMOLLM, write_tiny_model

pytestmark = pytest.mark.slow

TUNE, ALIGN = "docs/guides/fine-tune.md", "docs/guides/align.md"
# page: the page that it starts from, and the runs and files that it says it makes
EXPECTED = {
    "README.md": (None, ["runs/sums", "runs/sums/results"]),
    TUNE: (None, ["runs/sft", "runs/sft/curves.png"]),
    ALIGN: (TUNE, ["runs/dpo", "runs/rm", "runs/ppo"]),
    "docs/guides/rl.md": (None, ["runs/grpo"]),
    "docs/guides/serve.md": (TUNE, ["answers.jsonl", "merged/config.json", "gguf/Modelfile"]),
    "docs/guides/scale.md": (None, ["runs/two-ranks", "runs/async"]),
    "docs/export.md": (TUNE, ["q8/model.gguf"]),
    "docs/generating.md": (None, []),
    "docs/inference.md": (TUNE, []),
    "docs/migrating.md": (None, ["runs/llamafactory", "runs/swift"]),
    "docs/rewards.md": (None, []),
    "docs/rl.md": (None, ["runs"]),
    "docs/scaling.md": (None, ["runs"]),
    "docs/serving.md": (ALIGN, []),
    "docs/tasks.md": (None, ["runs"]),
    "docs/training.md": (None, []),
    "docs/tuning.md": (TUNE, ["runs/qlora"]),
}
# Their commands take many minutes or need a GPU, so they are only parsed.
NOT_FOLLOWED = {"docs/performance.md", "docs/gpu.md", "docs/guarantees.md"}


@pytest.fixture(scope="module")
def after(tmp_path_factory):
    """The reader's folder after a page. After None, it is a new clone."""

    @functools.cache
    def folder_after(page):
        folder = tmp_path_factory.mktemp("reader")
        if page:
            shutil.copytree(folder_after(EXPECTED[page][0]), folder, dirs_exist_ok=True)
            follow(ROOT / page, folder)
        else:
            shutil.copytree(ROOT / "examples", folder / "examples")
            write_tiny_model(folder / SMOLLM, "llama")
        return folder

    return folder_after


@pytest.mark.parametrize("page", EXPECTED)
def test_a_reader_can_follow(page, after):
    clone = after(page)
    assert [name for name in EXPECTED[page][1] if not (clone / name).exists()] == []
    for run in map(Run, clone.glob("runs/*")):
        assert run.status["state"] == "finished"
        assert run.metrics[-1]["step"] == run.status["max_steps"]


def test_no_page_with_code_is_left_out():
    with_code = {
        name_of(page)
        for page in PAGES
        for block in blocks_of(page)
        if block.is_run and (block.commands or block.language == "python")
    }
    assert with_code - NOT_FOLLOWED == {*EXPECTED, "CONTRIBUTING.md"}


def test_the_examples_for_contributors_work(after, tmp_path):
    clone = shutil.copytree(after(None), tmp_path / "clone")
    shutil.copytree(ROOT / "src/strop", clone / "src/strop")
    change_source(ROOT / "CONTRIBUTING.md", clone)
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(clone / "src"), str(ROOT / "tests")])
    }
    command = [sys.executable, "-m", "docs.pages", "CONTRIBUTING.md"]
    subprocess.run(command, cwd=clone, env=variables, check=True)
    assert Run(clone / "runs/focal").config["focal_gamma"] == 2
