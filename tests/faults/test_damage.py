"""Files that were cut off, as by a copy that did not finish."""

import os
import shutil

import pytest

from faults import jobs
from faults.victims import refusal, succeeds
from strop.runs.checkpoints import saved_steps
from strop.runs.folder import Run
from strop.runs.writer import RunWriter


def cut(path, share=0.5):
    os.truncate(path, int(path.stat().st_size * share))


def resume(folder, *flags):
    return "train", "--resume", "--output_dir", folder, *flags


@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("trainer.safetensors", 0.99),
        pytest.param("trainer.safetensors", 0, marks=pytest.mark.slow),
        pytest.param("trainer.json", 0.5, marks=pytest.mark.slow),
    ],
)
def test_a_run_goes_on_from_the_checkpoint_before(stopped, finished, name, share):
    cut(stopped / "checkpoints/step-4" / name, share)
    said = succeeds(*resume(stopped, "--save_total_limit", 1))
    assert f"step-4 is damaged: {name} is cut off" in said and "Resuming after step 2." in said
    assert jobs.learnt(stopped) == jobs.learnt(finished)
    assert {p.name for p in (stopped / "checkpoints").iterdir()} == {"step-4", "step-4.damaged-1"}


@pytest.mark.slow
def test_with_no_whole_checkpoint_the_next_step_is_named(stopped, finished):
    for path in stopped.glob("checkpoints/*/trainer.safetensors"):
        cut(path)
    assert "or move that folder away and resume" in refusal(*resume(stopped))
    assert (saved_steps(stopped), Run(stopped).metrics) == ([2, 4], Run(finished).metrics)
    (stopped / "checkpoints").rename(stopped / "away")
    succeeds(*resume(stopped))
    assert jobs.learnt(stopped) == jobs.learnt(finished)


@pytest.mark.slow
def test_a_damaged_best_checkpoint_is_made_again(llama, rows, tmp_path):
    best = "--val_size 2 --eval_steps 2 --load_best_model_at_end"
    flags = *best.split(), "--save_steps", 1, "--save_total_limit", 9
    succeeds(*jobs.train(llama, rows, tmp_path), *flags, "--learning_rate", 0.03)
    before, step = jobs.learnt(tmp_path), Run(tmp_path).status["best_step"]
    assert 1 < step < 5
    cut(tmp_path / f"checkpoints/step-{step}/trainer.safetensors")
    cut(tmp_path / "final/model.safetensors")
    assert f"Resuming after step {step - 1}." in succeeds(*resume(tmp_path))
    assert jobs.learnt(tmp_path) == before


@pytest.mark.slow
def test_a_damaged_status_loses_neither_steps_nor_the_runs_options(stopped, finished):
    cut(stopped / "status.json")
    assert "started with batch_size 2" in refusal(*resume(stopped, "--batch_size", 3))
    said = succeeds(*resume(stopped))
    assert "status.json is damaged" in said and "Resuming after step 4." in said
    assert jobs.learnt(stopped) == jobs.learnt(finished)


def test_a_status_that_lost_its_steps_does_not_free_the_folder(stopped, finished, llama, rows):
    cut(stopped / "status.json")
    with pytest.raises(KeyboardInterrupt), RunWriter(stopped, resumes=True):
        raise KeyboardInterrupt  # while the model loads
    assert "or go on with resume" in refusal(*jobs.train(llama, rows, stopped, "grpo"))
    assert Run(stopped).metrics == Run(finished).metrics


@pytest.mark.slow
def test_a_log_keeps_its_whole_lines(stopped, finished):
    lines = (stopped / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (stopped / "metrics.jsonl").write_bytes(b"".join(lines[:2]) + lines[2][:30])
    assert "metrics.jsonl was cut off" in succeeds(*resume(stopped))
    assert [line["step"] for line in Run(stopped).metrics] == [1, 2, 5]
    assert jobs.learnt(stopped)[1] == jobs.learnt(finished)[1]


def test_half_a_config_is_not_completed_with_defaults(stopped, rows):
    text = (stopped / "config.yaml").read_text()
    for end in 0, 9, text.index("learning_rate:"), len(text) - 9:
        (stopped / "config.yaml").write_text(text[:end])
        assert "config.yaml is cut off. Restore it" in refusal(*resume(stopped))
    checkpoint = stopped / "checkpoints/step-4"
    assert "config.yaml is cut off" in refusal(*jobs.evaluate(checkpoint, rows, stopped / "out"))


@pytest.mark.slow
@pytest.mark.parametrize("damage", [cut, os.remove, lambda path: shutil.rmtree(path.parent)])
def test_a_damaged_final_model_is_made_again(finished, tmp_path, damage):
    folder = shutil.copytree(finished, tmp_path / "run")
    damage(folder / "final/adapter_model.safetensors")
    assert "is damaged, and is made again" in succeeds(*resume(folder))
    assert jobs.learnt(folder) == jobs.learnt(finished)


@pytest.mark.slow
@pytest.mark.parametrize("is_adapter", [False, True])
def test_each_damaged_file_of_a_model_is_named(llama, finished, rows, tmp_path, is_adapter):
    model = shutil.copytree(finished / "final" if is_adapter else llama, tmp_path / "model")
    out = tmp_path / "out"
    for name, content in jobs.contents(model).items():
        if name == "README.md":
            continue
        cut(model / name)
        for words in (
            jobs.train(model, rows, out / "run"),
            jobs.infer(model, rows, out / name),
            jobs.export(model, out / "hf"),
            jobs.export(model, out / "gguf", "gguf"),
        ):
            expected = "chat template" if name.endswith(".jinja") else f"{name} is cut off"
            assert expected in refusal(*words), words
        (model / name).write_bytes(content)
