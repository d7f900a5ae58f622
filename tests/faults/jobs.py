"""The commands that faults happen to, and what they leave."""

import json
from pathlib import Path

from strop.runs.folder import Run

EXACT = "--dtype", "float32", "--device", "cpu"
STAGES = {
    "sft": "--tuner_type full --save_total_limit 1",
    "grpo": "--stage grpo --num_generations 2 --max_completion_length 4 --kv_cache_tokens 1024",
}


def length(completions):
    return [len(text) + sum(map(ord, text)) % 3 for text in completions]


def train(model, rows, folder, stage="sft"):
    flags = f"--batch_size 2 --max_steps 5 --save_steps 2 --learning_rate 3e-3 {STAGES[stage]}"
    reward = ["--reward_funcs", f"{__file__}:length"] * (stage == "grpo")
    return ["train", *_inputs(model, rows), "--output_dir", folder, *flags.split(), *reward]


def infer(model, rows, folder):
    flags = "--max_new_tokens 6 --max_batch_size 2 --write_batch_size 1 --kv_cache_tokens 1024"
    return ["infer", *_inputs(model, rows), "--result_path", folder / "out.jsonl", *flags.split()]


def evaluate(model, rows, folder):
    flags = "--max_new_tokens 4 --metric acc perplexity --kv_cache_tokens 1024"
    return ["eval", *_inputs(model, rows), "--output_dir", folder, *flags.split()]


def export(model, folder, kind="hf"):
    return ["export", "--model", model, "--output_dir", folder, "--format", kind]


def _inputs(model, rows):
    return "--model", model, "--dataset", rows, *EXACT


def learnt(folder):
    """All that a run leaves, less the times."""
    logs = [Run(folder).read_log(f"{name}.jsonl") for name in ("metrics", "completions")]
    logs = [[{k: v for k, v in r.items() if "seconds" not in k} for r in log] for log in logs]
    final = contents(folder / "final").items()
    return logs, {name: json.loads(c) if name.endswith(".json") else c for name, c in final}


def answers(folder):
    """Not the log-probs, whose last digits depend on the batch."""
    lines = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    return [(line["row"], line["response"]) for line in lines]


def contents(folder):
    """Of the files at its top."""
    return {path.name: path.read_bytes() for path in filter(Path.is_file, folder.iterdir())}
