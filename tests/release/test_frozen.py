"""Run folders, checkpoints and adapters that a release wrote open in every later one."""

import json
import shutil
import tomllib

import pytest

import strop
from release.freeze import FROZEN, PLACE, answer_of, copy_with
from strop.runs.folder import Run


@pytest.fixture(params=sorted(FROZEN.iterdir()), ids=lambda path: path.name)
def old(request, tmp_path):
    return copy_with(request.param, tmp_path / "old", PLACE, str(tmp_path / "old"))


def expected(old):
    return json.loads((old / "expected.json").read_bytes())


def assert_answers_as(model, old, name):
    found, wanted = answer_of(model), expected(old)["answers"][name]
    assert found["token_ids"] == wanted["token_ids"]
    assert found["logprobs"] == pytest.approx(wanted["logprobs"], abs=1e-3)


def test_this_version_is_frozen():
    version = tomllib.loads((FROZEN.parents[2] / "pyproject.toml").read_text())["project"][
        "version"
    ]
    assert "dev" in version or (FROZEN / version).is_dir()


def test_a_run_a_checkpoint_and_a_lone_adapter_generate_as_they_did(old):
    for name in "finished", "sft/checkpoints/step-2":
        assert_answers_as(old / name, old, name)
    assert_answers_as(shutil.move(old / "finished/final", old / "adapter"), old, "finished")


@pytest.mark.parametrize(
    "stage", ["sft", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dpo", "grpo"))]
)
def test_a_stopped_run_ends_as_an_unbroken_one_did(old, stage):
    before = Run(old / stage).metrics
    run = strop.train(resume=True, output_dir=old / stage)
    assert len(before) == 2
    assert run.metrics[:2] == before  # with their times, so it did not start again
    losses = [line["loss"] for line in run.metrics]
    assert losses == pytest.approx(expected(old)["losses"][stage], abs=1e-4)
    assert_answers_as(run, old, f"{stage}-resumed")


def test_a_later_format_is_refused(old):
    checkpoint = old / "sft/checkpoints/step-2"
    assert Run(old / "sft").status["format_version"] >= 1
    for path in old / "finished/final/strop.json", checkpoint / "trainer.json":
        facts = json.loads(path.read_bytes())
        path.write_text(json.dumps(facts | {"format_version": facts["format_version"] + 1000}))
    with pytest.raises(strop.StropError, match="newer Strop"):
        strop.load(old / "finished")
    with pytest.raises(strop.StropError, match="newer Strop"):
        strop.train(resume=True, output_dir=old / "sft")


def test_a_later_status_is_refused_and_left_as_it_is(old):
    path = old / "sft/status.json"
    path.write_text(later := json.dumps(json.loads(path.read_bytes()) | {"format_version": 1000}))
    with pytest.raises(strop.StropError, match="newer Strop"):
        _ = Run(old / "sft").status
    with pytest.raises(strop.StropError, match="newer Strop"):
        strop.train(resume=True, output_dir=old / "sft")
    assert path.read_text() == later
