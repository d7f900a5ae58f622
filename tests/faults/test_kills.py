"""SIGKILL at 50 random moments. A moment is a line of Strop's, not a time, so that it is inside the
work on a machine of any speed."""

import os
import random
import shutil
import signal
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import strop
from faults import jobs
from faults.victims import in_child, passes_in_child, succeeds
from strop.runs.checkpoints import checkpoint_name, saved_steps
from strop.runs.damage import damage_in
from strop.runs.folder import Run

pytestmark = pytest.mark.slow
SOURCE = str(Path(strop.__file__).parent)
# What these run depends on the clock, or on what Numba has cached.
UNSTEADY = "/kernels/", "display.py", "console.py", "pacing.py", "inference/job.py"
PHASES = {
    "Loop._take_step": "training",
    "Loop._save_checkpoint": "saving",
    "Loop._save_final": "saving",
    "BuiltinEngine._step": "answering",
    "ResultWriter.write": "appending",
    "TransformersExport._save": "writing",
    "GgufExport._write_file": "writing",
    "_move_in": "publishing",
}


def traced(words, moment=None):
    """The lines that the command runs in each phase. It is killed at `moment`: a phase, and an
    index into its lines."""
    lines, inside = defaultdict(list), []

    def on_call(frame, *_):
        file = frame.f_code.co_filename
        if not file.startswith(SOURCE) or any(part in file for part in UNSTEADY):
            return None
        if frame.f_code.co_qualname in PHASES:
            inside.append(frame)
        return on_line if inside else None

    def on_line(frame, event, _):
        if event == "return" and inside and frame is inside[-1]:
            inside.pop()
        elif event == "line" and inside:
            phase = PHASES[inside[-1].f_code.co_qualname]
            if (phase, len(lines[phase])) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            lines[phase].append((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    sys.settrace(on_call)
    succeeds(*words)
    sys.settrace(None)
    return dict(lines)


def killed(command, whole, kills, prepare=Path.mkdir):
    """Runs the command to its end in `whole`, and yields a folder for each kill."""
    prepare(whole)
    lines, draws = passes_in_child(traced, command(whole)), random.Random(0)
    for phase, count in kills.items():
        # Each line is as likely, or loops would take the kills from the few that rename files.
        for line in draws.sample(sorted(set(lines[phase])), count):
            index = draws.choice([i for i, found in enumerate(lines[phase]) if found == line])
            prepare(folder := whole.with_name(f"{phase}-{index}"))
            ending = in_child(traced, command(folder), (phase, index))
            assert ending.status == -signal.SIGKILL, (line, ending.output)
            yield folder


@pytest.mark.parametrize("stage", jobs.STAGES)
def test_training(llama, rows, tmp_path, stage):
    def command(folder):
        return jobs.train(llama, rows, folder, stage)

    for folder in killed(command, tmp_path / "whole", {"training": 4, "saving": 8}):
        steps = saved_steps(folder)
        # The checkpoint of the last step that was logged may not be whole yet.
        assert max(steps, default=0) >= (Run(folder).status["step"] - 1) // 2 * 2
        for model in [folder / checkpoint_name(step) for step in steps] + [*folder.glob("final")]:
            assert not damage_in(model.iterdir())
        if steps:
            assert strop.load(folder / checkpoint_name(steps[-1]), dtype="float32").model
        succeeds("train", "--resume", "--output_dir", folder)
        assert jobs.learnt(folder) == jobs.learnt(tmp_path / "whole")
        assert not list(folder.rglob(".*"))


def test_inference(llama, rows, tmp_path):
    def command(folder):
        return jobs.infer(llama, rows, folder)

    kept = []
    for folder in killed(command, tmp_path / "whole", {"answering": 5, "appending": 5}):
        before, expected = (folder / "out.jsonl").read_bytes(), jobs.answers(tmp_path / "whole")
        kept.append(len(jobs.answers(folder)))
        succeeds(*command(folder))
        assert (folder / "out.jsonl").read_bytes().startswith(before)
        assert jobs.answers(folder) == expected
    assert any(0 < count < len(expected) for count in kept)


@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_export_over_an_earlier_one(llama, finished, tmp_path, kind):
    succeeds(*jobs.export(llama, tmp_path / "earlier", kind))
    (tmp_path / "earlier/notes.txt").write_text("mine")
    earlier = jobs.contents(tmp_path / "earlier")

    def command(folder):
        return [*jobs.export(finished, folder, kind), "--overwrite_output_dir"]

    def prepare(folder):
        shutil.copytree(tmp_path / "earlier", folder)

    for folder in killed(command, tmp_path / "whole", {"writing": 3, "publishing": 5}, prepare):
        found, whole = jobs.contents(folder), jobs.contents(tmp_path / "whole")
        if found not in (earlier, whole):  # between two renames: it must not pass for a model
            assert not found.keys() & {"config.json", "Modelfile"}
        succeeds(*command(folder))
        assert jobs.contents(folder) == whole
        assert jobs.contents(folder / "old-1") | {"notes.txt": b"mine"} == earlier
        assert not list(folder.glob(".*"))
    assert kind == "gguf" or AutoModelForCausalLM.from_pretrained(folder)
