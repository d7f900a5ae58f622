"""Two jobs that are given one folder."""

import pytest

from faults import jobs
from faults.victims import refusal, succeeds
from strop.inference.export.hf import TransformersExport
from strop.inference.results import ResultWriter
from strop.training import job
from strop.training.optimizer import Optimizer


def meanwhile(patch, owner, method, words):
    """Runs a second command while the first is in this method. The list gets its messages."""
    original, said = getattr(owner, method), []

    def interrupted(*arguments):
        patch.setattr(owner, method, original)
        said.append(refusal(*words))
        return original(*arguments)

    patch.setattr(owner, method, interrupted)
    return said


@pytest.mark.parametrize(
    "flags",
    [
        ["--resume"],
        pytest.param([], marks=pytest.mark.slow),
        pytest.param(["--overwrite_output_dir"], marks=pytest.mark.slow),
    ],
)
def test_the_later_of_two_runs_gives_way(llama, rows, stopped, finished, monkeypatch, flags):
    # As when both start together: the folder was free when they looked, seconds before.
    monkeypatch.setattr(job, "_check_folder", lambda *_: None)
    second = [*jobs.train(llama, rows, stopped, "grpo"), *flags]
    said = meanwhile(monkeypatch, Optimizer, "step", second)
    succeeds("train", "--resume", "--output_dir", stopped)
    assert f"Another job is still writing {stopped}. Wait for it, or choose" in said[0]
    assert jobs.learnt(stopped) == jobs.learnt(finished)


@pytest.mark.slow
def test_the_later_of_two_exports_gives_way(llama, finished, tmp_path, monkeypatch):
    said = meanwhile(
        monkeypatch, TransformersExport, "_read_back", jobs.export(llama, tmp_path / "a")
    )
    succeeds(*jobs.export(finished, tmp_path / "a"))
    succeeds(*jobs.export(finished, tmp_path / "alone"))
    assert "Another job is still writing" in said[0]
    assert jobs.contents(tmp_path / "a") == jobs.contents(tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize("command", [jobs.infer, jobs.evaluate])
def test_the_later_of_two_inferences_gives_way(llama, rows, tmp_path, monkeypatch, command):
    said = meanwhile(monkeypatch, ResultWriter, "write", command(llama, rows, tmp_path))
    succeeds(*command(llama, rows, tmp_path))
    assert "Another job is still writing" in said[0]
    results = tmp_path / ("out.jsonl" if command is jobs.infer else "responses.jsonl")
    assert len(results.read_text().splitlines()) == 8
