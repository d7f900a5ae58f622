"""The work that every contestant is given. Standard library only: each environment imports it."""

import json
import os
import re
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from random import Random

SYSTEM = "Solve the problem step by step, and end with a line of the form: #### number"
LORA_RANK = 16
LORA_ALPHA = 32
LEARNING_RATE = 1e-5
# Rows per forward pass for the peers. More of them pad more, and are slower on a CPU.
PEER_MICRO_BATCH = int(os.environ.get("PEER_MICRO_BATCH", "2"))
PREFIX_TOKENS = 16
LARGER, GPT2 = "HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"
COMPILE = "compile"  # not timed: it fills Strop's cache of compiled kernels

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Workload:
    kind: str
    peers: tuple[str, ...]
    rows: int = 8
    samples: int = 8
    max_new_tokens: int = 256
    worked_examples: int = 0
    warmup_steps: int = 0
    timed_steps: int = 1
    model: str | None = None  # instead of the one that the command names
    dtype: str | None = None  # likewise, for all tools
    tuner: str = "lora"
    answers_joined: int = 1
    ignores_eos: bool = False

    @property
    def steps(self) -> int:
        return self.warmup_steps + self.timed_steps


_ROLLOUT = Workload("generate", ("strop-int8", "vllm"))
_SFT = Workload("sft", ("trl",), rows=8, warmup_steps=1)
WORKLOADS = {
    COMPILE: Workload("compile", (), rows=1, max_new_tokens=4),
    "rollout": _ROLLOUT,
    "rollout-few-shot": replace(_ROLLOUT, worked_examples=4),
    "single": Workload(
        "generate",
        ("strop-int8", "vllm", "transformers", "llama_cpp"),
        rows=1,
        samples=1,
        ignores_eos=True,
    ),
    "sft": Workload("sft", ("trl", "swift"), rows=16, warmup_steps=1, timed_steps=3),
    "dpo": Workload("dpo", ("trl",), warmup_steps=1, timed_steps=2),
    "rm": Workload("rm", ("trl",), warmup_steps=1, timed_steps=2),
    "kto": Workload("kto", ("trl",), rows=16, warmup_steps=1, timed_steps=2),
    "prepare": Workload("prepare", ("trl",), rows=100_000),
    "prepare-turns": Workload("prepare", ("trl",), rows=25_000, worked_examples=3),
    "prepare-million": Workload("prepare", (), rows=1_000_000),
    "grpo": Workload("grpo", ("trl", "trl-vllm")),
    "grpo-few-shot": Workload("grpo", ("trl",), max_new_tokens=128, worked_examples=4),
    "rollout-short": Workload("generate", ("vllm",), rows=32, max_new_tokens=16),
    "rollout-360m": Workload("generate", ("vllm",), max_new_tokens=64, model=LARGER),
    "rollout-gpt2": Workload("generate", ("vllm",), max_new_tokens=64, model=GPT2),
    "rollout-fp32": Workload("generate", ("vllm",), max_new_tokens=64, dtype="float32"),
    "sft-360m": replace(_SFT, model=LARGER),
    "sft-gpt2": replace(_SFT, model=GPT2),
    "sft-fp32": replace(_SFT, dtype="float32"),
    "sft-full": replace(_SFT, tuner="full"),
    "sft-prefix": replace(_SFT, tuner="prefix"),
    "sft-long": replace(_SFT, rows=1, answers_joined=31),
    "grpo-short": Workload("grpo", ("trl",), max_new_tokens=16),
    "ppo": Workload("ppo", ("trl-old",), samples=1, rows=32, max_new_tokens=64),
    "export": Workload("export", ("transformers", "swift")),
}


def conversations(workload: Workload, data: Path) -> list[Messages]:
    """One conversation per row, ending with its answer. Worked examples are the last rows."""
    rows = _read(data)
    opening = [{"role": "system", "content": SYSTEM}]
    for row in rows[len(rows) - workload.worked_examples :]:
        opening += _exchange(row)
    answers, count = [row["answer"] for row in rows], workload.answers_joined
    return [
        opening + _exchange(row | {"answer": "\n".join(answers[at * count : (at + 1) * count])})
        for at, row in enumerate(rows[: workload.rows * workload.steps])
    ]


def write_chats(workload: Workload, data: Path, path: Path) -> None:
    """Goes round and round the data, with new digits each time."""
    rows, random = cycle(_read(data)), Random(0)

    def varied(text: str) -> str:
        return re.sub("[1-9]", lambda _: random.choice("123456789"), text)

    with path.open("w", encoding="utf-8") as file:
        for _ in range(workload.rows):
            messages = [{"role": "system", "content": SYSTEM}]
            for row in islice(rows, workload.worked_examples + 1):
                messages += _exchange({name: varied(text) for name, text in row.items()})
            file.write(json.dumps({"messages": messages}) + "\n")


def _read(data: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines() if line]


def _exchange(row: dict[str, str]) -> Messages:
    return [
        {"role": "user", "content": row["question"]},
        {"role": "assistant", "content": row["answer"]},
    ]


def reward_by_position(completions: list[object], **_: object) -> list[float]:
    """Differs within every group of 8 and never equals its mean, so no sample can be skipped."""
    return [float(index % 8) for index in range(len(completions))]
