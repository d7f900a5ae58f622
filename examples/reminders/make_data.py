"""Writes the guides' task beside this file: a request for a reminder, turned into JSON.

No chore is in both the held-out rows and the others.
"""

import json
import random
from pathlib import Path

CHORES = [
    *("water the plants", "pay the rent", "back up the laptop", "buy milk", "feed the cat"),
    *("book a table", "return the books", "clean the oven", "charge the bike", "send the invoice"),
    *("defrost the freezer", "order more paper", "wash the car", "pack a lunch", "mow the lawn"),
]
HELD_OUT_CHORES = ["renew the passport", "post the parcel", "bake bread", "lock the shed"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
REQUESTS = [
    "Remind me to {chore} on {day} at {time}.",
    "On {day} at {time} I have to {chore}.",
    "Don't let me forget to {chore} at {time} on {day}.",
    "{day}, {time}: {chore}",
]
OTHERS = ["How do I {chore}?", "There is no need to {chore} on {day}.", "Why should I {chore}?"]


def exchange(chance: random.Random, forms: list[str], chores: list[str]) -> tuple[str, str]:
    chore, day = chance.choice(chores), chance.choice(DAYS)
    time = f"{chance.randint(1, 11)} {chance.choice(['am', 'pm'])}"
    prompt = chance.choice(forms).format(chore=chore, day=day, time=time)
    return prompt, json.dumps({"task": chore, "day": day, "time": time})


def conversation(chance: random.Random, chores: list[str]) -> dict[str, list[dict[str, str]]]:
    turns = zip(("user", "assistant"), exchange(chance, REQUESTS, chores), strict=True)
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def pair(chance: random.Random, chores: list[str]) -> dict[str, str]:
    """A message that asks for no reminder should get `null`."""
    asks = chance.random() < 0.5
    prompt, reminder = exchange(chance, REQUESTS if asks else OTHERS, chores)
    chosen, rejected = (reminder, "null") if asks else ("null", reminder)
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def main(folder: Path) -> None:
    chance = random.Random(0)
    files = {
        "train.jsonl": [conversation(chance, CHORES) for _ in range(64)],
        "held_out.jsonl": [conversation(chance, HELD_OUT_CHORES) for _ in range(16)],
        "pairs.jsonl": [pair(chance, CHORES) for _ in range(64)],
        "held_out_pairs.jsonl": [pair(chance, HELD_OUT_CHORES) for _ in range(16)],
    }
    for name, rows in files.items():
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        (folder / name).write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    main(Path(__file__).parent)
