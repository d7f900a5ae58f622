"""Teaches SmolLM2-135M to use a calculator for products that it can't do in its head.

SFT shows the format, with only some answers using the tool. GRPO then finds out that it pays.
"""

import random
import sys
from pathlib import Path

from transformers.utils import get_json_schema

import strop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first number
        b: The second number
    """
    return int(a) * int(b)


def problems(count: int, seed: int) -> list[dict]:
    draw = random.Random(seed).randint
    pairs = [(draw(101, 999), draw(11, 99)) for _ in range(count)]
    return [{"question": f"What is {a} * {b}?", "answer": a * b, "a": a, "b": b} for a, b in pairs]


def demonstration(row: dict, uses_tool: bool) -> dict:
    call = {"name": "multiply", "arguments": {"a": row["a"], "b": row["b"]}}
    work = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": row["answer"]}]
    question = {"role": "user", "content": row["question"]}
    answer = {"role": "assistant", "content": f"It is {row['answer']}."}
    return {"messages": [question, *work * uses_tool, answer], "tools": [get_json_schema(multiply)]}


def main(folder: Path) -> None:
    shown = [demonstration(row, index % 3 == 0) for index, row in enumerate(problems(120, seed=0))]
    start = strop.train(
        model=MODEL, dataset=shown, batch_size=4, learning_rate=5e-4, output_dir=folder / "sft"
    )
    strop.train(
        stage="grpo",
        model=start,
        dataset=problems(40, seed=1),
        val_dataset=problems(40, seed=2),
        tools=[multiply],
        reward_funcs=["accuracy"],
        batch_size=4,
        max_completion_length=48,
        max_turns=2,
        eval_steps=5,
        learning_rate=2e-4,
        output_dir=folder / "grpo",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/calculator"))
