"""Runs each stage on a small real task, with default settings, and prints its held-out scores."""

import argparse
import json
from pathlib import Path

import strop

SUMS = Path(__file__).parents[1] / "examples/sums"


def tasks(pairs: list[dict], documents: Path, folder: Path) -> dict[str, tuple[str, dict]]:
    """For each run, the metric to show and the options. sft, rm and ppo are a chain."""

    def split(rows: list[dict], start: int, count: int) -> dict:
        return {"dataset": rows[start : start + count], "val_dataset": rows[-100:]}

    sides = ("chosen", "rejected")
    texts = [{"text": row[side], "label": side} for row in pairs for side in sides]
    sums = {"dataset": SUMS / "train.jsonl", "val_dataset": SUMS / "held_out.jsonl"}
    sft, short = folder / "sft", {"max_completion_length": 24}
    return {
        "pt": ("loss", {"stage": "pt", "dataset": documents, "val_size": 0.2, "max_length": 128}),
        "sft": ("loss", split(pairs, 0, 160)),
        "rm": ("accuracy", {"stage": "rm", "model": sft, **split(pairs, 160, 800)}),
        "ppo": (
            "reward",
            {
                "stage": "ppo",
                "model": sft,
                "reward_model": folder / "rm",
                **short,
                **split(pairs, 0, 640),
            },
        ),
        "dpo": ("accuracy", {"stage": "dpo", "model": sft, **split(pairs, 160, 320)}),
        "kto": ("accuracy", {"stage": "kto", "model": sft, **split(pairs, 160, 240)}),
        "seq_cls": ("accuracy", {"task_type": "seq_cls", **split(texts, 0, 1280)}),
        "grpo": (
            "reward",
            {"stage": "grpo", "reward_funcs": "accuracy", "max_completion_length": 16, **sums},
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="Alpaca rows in JSON, with chosen and rejected")
    parser.add_argument("documents", type=Path, help="rows of `text`")
    parser.add_argument("folder", type=Path, help="for the runs")
    parser.add_argument("--only", nargs="+")
    arguments = parser.parse_args()
    pairs = json.loads(arguments.pairs.read_bytes())
    print("| Run | Steps | Held-out | Before | After |\n|---|--:|---|--:|--:|")
    for name, (metric, options) in tasks(pairs, arguments.documents, arguments.folder).items():
        if name in (arguments.only or [name]):
            common = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "eval_steps": 10**6}
            run = strop.train(**common | options, output_dir=arguments.folder / name)
            scores = " | ".join(f"{scores[metric]:.3f}" for scores in run.validation)
            print(f"| `{name}` | {len(run.metrics)} | {metric} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
