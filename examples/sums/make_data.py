"""Writes the demo's task beside this file: two-digit sums, with no pair in both files."""

import json
import random
from itertools import combinations_with_replacement
from pathlib import Path

SIZES = {"held_out.jsonl": 200, "train.jsonl": 400}


def main(folder: Path) -> None:
    chance = random.Random(0)
    pairs = list(combinations_with_replacement(range(10, 100), 2))
    chance.shuffle(pairs)
    for name, size in SIZES.items():
        with (folder / name).open("w", encoding="utf-8") as file:
            for _ in range(size):
                first, second = chance.sample(pairs.pop(), 2)
                row = {"question": f"What is {first} + {second}?", "answer": str(first + second)}
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    main(Path(__file__).parent)
