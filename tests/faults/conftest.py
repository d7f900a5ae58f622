import shutil

import pytest

from faults import jobs
from faults.victims import succeeds
from support import sums, write_rows


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", sums(8))


@pytest.fixture(scope="session")
def finished(llama, rows, tmp_path_factory):
    """A LoRA run of five steps, with checkpoints after the second and the fourth."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    succeeds(*jobs.train(llama, rows, folder, "grpo"))
    return folder


@pytest.fixture
def stopped(finished, tmp_path):
    """That run, as if it had been stopped in its last step."""
    folder = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("final"))
    status = folder / "status.json"
    status.write_text(status.read_text().replace('"finished"', '"stopped"'))
    return folder
