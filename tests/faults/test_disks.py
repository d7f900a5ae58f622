"""A disk that fills up, and folders that can't be written."""

import resource
import shutil
import signal
import sys

import pytest

import strop
from faults import confinement, jobs
from faults.victims import passes_in_child, refusal, succeeds
from faults.victims import strop as command
from strop.runs.checkpoints import saved_steps
from strop.runs.folder import Run
from strop.training.optimizer import Optimizer

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
PAGE = 4096
FULL = "No space left on device. Free some space"


def on_own_disk(scenario, tmp_path, *arguments):
    (disk := tmp_path / "disk").mkdir()
    if passes_in_child(scenario, disk, *arguments) == "refused":
        pytest.skip("Mounting a file system is not permitted here.")


def before_step(patch, step, action):
    calls, update = iter(range(1, 100)), Optimizer.step

    def acting(*arguments):
        if next(calls) == step:
            action()
        return update(*arguments)

    patch.setattr(Optimizer, "step", acting)


def training_fills_it(disk, llama, rows, finished):
    if not confinement.mount_disk(disk, 2**24):
        return "refused"
    # With so much room, it is another file each time that does not fit.
    sizes = [
        -(-len(c) // PAGE) * PAGE for c in jobs.contents(finished / "checkpoints/step-4").values()
    ]
    adapter = -(-(finished / "final/adapter_model.safetensors").stat().st_size // PAGE) * PAGE
    for room in 0, PAGE, *range(adapter + PAGE, adapter + 5 * PAGE, PAGE), sum(sizes) - PAGE:
        with pytest.MonkeyPatch.context() as patch:
            before_step(patch, 3, lambda: confinement.fill(disk, room))  # noqa: B023
            said = refusal(*jobs.train(llama, rows, disk / "run", "grpo"))
        assert FULL in said and "Step 2 is saved. To go on: strop train --resume" in said, said
        assert FULL in Run(disk / "run").status["error"]
        assert not list(disk.rglob(".*"))
        (disk / "filler").unlink()
        succeeds("train", "--resume", "--output_dir", disk / "run")
        assert jobs.learnt(disk / "run") == jobs.learnt(finished)
        shutil.rmtree(disk / "run")
    return None


def test_training_goes_on_once_there_is_room(llama, rows, finished, tmp_path):
    on_own_disk(training_fills_it, tmp_path, llama, rows, finished)


def others_fill_it(disk, llama, rows, finished):
    if not confinement.mount_disk(disk, 2**24):
        return "refused"
    whole, out = disk.with_name("whole"), disk / "out"
    for job in jobs.infer, jobs.evaluate, jobs.train:
        succeeds(*job(llama, rows, whole / job.__name__))
        for room in 0, PAGE:
            filler = confinement.fill(disk, room)
            status, said = command(*job(llama, rows, out))
            assert (status == 2 and FULL in said) or (room and job is jobs.infer), said
            filler.unlink()
            succeeds(*job(llama, rows, out))
            if job is jobs.infer:
                assert jobs.answers(out) == jobs.answers(whole / "infer")
            assert jobs.contents(out).keys() == jobs.contents(whole / job.__name__).keys()
            shutil.rmtree(out)
    for kind in "hf", "gguf":
        succeeds(*jobs.export(llama, out, kind))
        earlier = jobs.contents(out)
        largest = max(map(len, earlier.values()))
        for room in 0, largest // 2, *(largest + pages * PAGE for pages in (3, 4) if kind == "hf"):
            filler = confinement.fill(disk, room)
            assert FULL in refusal(*jobs.export(finished, out, kind), "--overwrite_output_dir")
            assert (jobs.contents(out), len(list(out.iterdir()))) == (earlier, len(earlier))
            filler.unlink()
    confinement.make_read_only(disk)
    assert "Read-only file system. Choose a place" in refusal(*jobs.train(llama, rows, disk / "a"))
    return None


def test_a_full_disk_spoils_no_result_and_no_earlier_export(llama, rows, finished, tmp_path):
    on_own_disk(others_fill_it, tmp_path, llama, rows, finished)


def with_small_files(llama, rows, folder):
    def shrink():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))

    before_step(pytest.MonkeyPatch(), 3, shrink)
    return refusal(*jobs.train(llama, rows, folder, "grpo"))


def test_a_failed_save_keeps_the_checkpoint_before_it(llama, rows, finished, tmp_path):
    """It needs no mount, so it runs where the two above can't."""
    assert "File too large" in passes_in_child(with_small_files, llama, rows, tmp_path)
    assert saved_steps(tmp_path) == [2]
    succeeds("train", "--resume", "--output_dir", tmp_path)
    assert jobs.learnt(tmp_path) == jobs.learnt(finished)


def without_permission(llama, rows, stopped, finished):
    confinement.obey_permissions()
    before, resume = jobs.contents(stopped), ["train", "--resume", "--output_dir", stopped]
    (empty := stopped.with_name("empty")).mkdir(0o555)
    for words in (
        *(job(llama, rows, empty) for job in (jobs.train, jobs.infer, jobs.evaluate)),
        jobs.train(llama, rows, empty / "new"),
        jobs.export(llama, empty),
        jobs.export(llama, empty / "new", "gguf"),
    ):
        assert "Permission denied. Choose a place that you may write to." in refusal(*words)
    stopped.chmod(0o555)
    assert "Permission denied. Choose" in refusal(*resume)
    assert jobs.contents(stopped) == before
    assert strop.load(stopped / "checkpoints/step-4", dtype="float32").model
    (shards := empty.with_name("shards")).mkdir()
    (shards / "open.jsonl").symlink_to(rows)
    (shards / "shut.jsonl").symlink_to(stopped / "metrics.jsonl")
    stopped.chmod(0)
    for words in (
        resume,
        jobs.export(stopped, empty),
        jobs.infer(llama, stopped / "rows.jsonl", empty),
        ["data", stopped / "config.yaml"],
        *(
            jobs.infer(llama, data, empty.with_name("open"))
            for data in (shards, shards / "*.jsonl")
        ),
        [*jobs.infer(llama, rows, empty.with_name("open")), "--metric", f"{stopped}/rewards.py:a"],
    ):
        assert "Permission denied" in refusal(*words)
    stopped.chmod(0o755)
    succeeds(*resume)
    return jobs.learnt(stopped) == jobs.learnt(finished)


def test_a_read_only_folder_is_named_and_left_as_it_is(llama, rows, stopped, finished):
    assert passes_in_child(without_permission, llama, rows, stopped, finished)
