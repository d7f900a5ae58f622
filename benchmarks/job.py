"""Runs one contestant on one workload, inside that contestant's environment."""

import importlib
import json
import sys
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from workloads import WORKLOADS, Messages, Workload, conversations, write_chats


@dataclass(frozen=True)
class Job:
    contestant: str
    workload_name: str
    model: str
    data: str
    dtype: str
    scratch: str
    started: float = 0.0  # when its process was
    steps: int | None = None  # that are timed, if not the workload's own
    dry_run: bool = False  # Strop then writes its estimate to `estimate.json`

    @property
    def workload(self) -> Workload:
        workload = WORKLOADS[self.workload_name]
        return replace(workload, timed_steps=self.steps or workload.timed_steps)

    @cached_property
    def conversations(self) -> list[Messages]:
        return conversations(self.workload, Path(self.data))

    @property
    def prompts(self) -> list[Messages]:
        return [messages[:-1] for messages in self.conversations]

    @property
    def prompt_completion_rows(self) -> list[dict[str, Messages]]:
        return [{"prompt": turns[:-1], "completion": turns[-1:]} for turns in self.conversations]

    @property
    def pair_rows(self) -> list[dict[str, Messages]]:
        """The rejected answer is the next row's."""
        own = self.conversations
        return [
            {"prompt": turns[:-1], "chosen": turns[-1:], "rejected": following[-1:]}
            for turns, following in zip(own, own[1:] + own[:1], strict=True)
        ]

    @property
    def labelled_rows(self) -> list[dict[str, object]]:
        return [row | {"label": i % 2 == 0} for i, row in enumerate(self.prompt_completion_rows)]

    def note_first_result(self) -> None:
        """The first token is there, or the first step is done."""
        if not (path := Path(self.scratch, "first")).exists():
            path.write_text(str(time.time()))

    def chat_file(self) -> str:
        write_chats(self.workload, Path(self.data), path := Path(self.scratch, "chats.jsonl"))
        return str(path)

    def timed_sft_tokens(self) -> int:
        return self._timed_tokens(self.conversations)

    def timed_pair_tokens(self) -> int:
        rejected = [row["prompt"] + row["rejected"] for row in self.pair_rows]
        return self._timed_tokens(self.conversations) + self._timed_tokens(rejected)

    def _timed_tokens(self, rows: list[Messages]) -> int:
        """The whole length of every row of the timed steps, without padding."""
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.model)
        timed = rows[self.workload.rows * self.workload.warmup_steps :]
        return sum(map(len, tokenizer.apply_chat_template(timed, return_dict=False)))


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    module = importlib.import_module(f"contestants.with_{job.contestant.split('-')[0]}")
    tokens, seconds = getattr(module, job.workload.kind)(job)
    Path(job.scratch, "result.json").write_text(json.dumps({"tokens": tokens, "seconds": seconds}))
