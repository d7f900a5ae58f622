"""Adds what this version writes to `frozen/`: PYTHONPATH=tests python -m release.freeze

Run it once for each release. What it has written for an earlier one is never changed.
"""

import json
import shutil
import signal
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import strop
from strop.runs.folder import METRICS
from strop.runs.writer import RunWriter
from support import chat, sums, write_rows, write_tiny_model

FROZEN = Path(__file__).with_name("frozen")
PLACE = "/FROZEN"  # stands for the folder that the runs were made in
TEXTS = ".json", ".jsonl", ".yaml", ".log", ".md"
STEPS, STOP = 4, 2
SHARED = {
    "max_steps": STEPS,
    "batch_size": 2,
    "learning_rate": 0.02,
    "lora_rank": 2,
    "lora_target": "q_proj,down_proj",
    "system": "Add.",
    "dtype": "float32",
    "device": "cpu",
}
# Each keeps other state in a checkpoint: none, reference log-probs, and rollouts not yet used up.
STAGES = {
    "sft": {},
    "dpo": {},
    "grpo": {
        "reward_funcs": "regex",
        "reward_regex": "[a-z]",
        "num_generations": 4,
        "max_completion_length": 6,
        "steps_per_generation": STEPS,
    },
}


def answer_of(model):
    engine = strop.load(model, dtype="float32", device="cpu")
    found = engine.generate([chat("What is 1 + 2?")], temperature=0, max_new_tokens=8)[0][0]
    return {"token_ids": list(found.token_ids), "logprobs": list(map(float, found.logprobs))}


def copy_with(source, target, before, now):
    """Run folders name their base model and their data by absolute paths."""
    shutil.copytree(source, target)
    for path in (path for path in target.rglob("*") if path.suffix in TEXTS):
        path.write_bytes(path.read_bytes().replace(before.encode(), now.encode()))
    return target


def write_runs(folder, scratch):
    """A stopped run of each stage, and a finished one. Returns what they should give."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    base = write_tiny_model(folder / "base", "llama", num_hidden_layers=1, **sizes)
    pairs = [{"prompt": r["question"], "chosen": r["answer"], "rejected": "No"} for r in sums(4)]
    shared = SHARED | {"model": base, "dataset": write_rows(folder / "pairs.jsonl", pairs)}
    losses, answers = {}, {}
    for stage, own in STAGES.items():
        options = shared | own | {"stage": stage}
        whole = folder / "finished" if stage == "sft" else scratch / stage
        losses[stage] = [line["loss"] for line in strop.train(**options, output_dir=whole).metrics]
        with patch.object(RunWriter, "append", _append_and_stop), suppress(KeyboardInterrupt):
            strop.train(**options, output_dir=folder / stage)
        answers[f"{stage}-resumed"] = answer_of(whole)
    for name in "finished", f"sft/checkpoints/step-{STOP}":
        answers[name] = answer_of(folder / name)
    (folder / "finished/curves.png").unlink()  # it is large, and nothing reads it
    for path in folder.glob("*/status.json"):
        status = json.loads(path.read_bytes()) | {"host": "frozen", "pid": 1, "since_boot": 0.0}
        path.write_text(json.dumps(status, indent=2))
    return {"losses": losses, "answers": answers}


def _append_and_stop(writer, name, records, append=RunWriter.append):
    append(writer, name, records := list(records))
    if name == METRICS and records[0]["step"] == STOP:
        signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    with tempfile.TemporaryDirectory() as name:
        made = Path(name).resolve() / "made"
        expected = write_runs(made, Path(name))
        (made / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
        copy_with(made, FROZEN / project["version"], str(made), PLACE)
