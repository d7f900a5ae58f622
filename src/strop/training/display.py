"""Progress for the person who watches: a bar in a terminal, and plain lines in a log."""

import re
import time
from collections import deque
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from strop.console import excerpt, say
from strop.runs.folder import VALIDATION, VALIDATION_COMPLETIONS, Run
from strop.training.validation import Findings

SECONDS_BETWEEN_LINES = 5
SHOWN_ANSWERS, SHOWN_ENDS = 4, (100, 55)
STEPS_WITHOUT_SIGNAL = 5


class Display:
    def __init__(self, steps: int, headline: str, is_shown: bool) -> None:
        self.steps, self.headline = steps, headline
        self.label = re.sub("/(.*)", r" (\1)", headline)
        console = Console(stderr=True)
        columns = BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)
        self.bar = Progress(
            *columns, console=console, disable=not (is_shown and console.is_terminal)
        )
        self.task = self.bar.add_task("starting", total=steps)
        self.recent: deque[dict[str, Any]] = deque(maxlen=20)
        self.last_line = -float("inf")
        self.before: Findings | None = None
        self.any_gradient = False

    def __enter__(self) -> "Display":
        if not self.bar.disable:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def recall(self, folder: Path) -> None:
        """A resumed run still compares its end with its start."""
        run = Run(folder)
        if scores := run.read_log(VALIDATION):
            answers = run.read_log(VALIDATION_COMPLETIONS)
            self.before = Findings(scores[0], [answer for answer in answers if not answer["step"]])
        self.any_gradient = any(step["grad_norm"] for step in run.metrics[:STEPS_WITHOUT_SIGNAL])

    def show_step(self, metrics: dict[str, Any]) -> None:
        self.recent.append(metrics)
        step = metrics["step"]
        seconds, tokens = (sum(m[name] for m in self.recent) for name in ("seconds", "tokens"))
        left = timedelta(seconds=round(seconds / len(self.recent) * (self.steps - step)))
        line = (
            f"step {step}/{self.steps}  {self.label} {_number(metrics.get(self.headline))}  "
            f"{tokens / seconds:,.0f} tokens/s  {left} left"
        )
        self.bar.update(self.task, completed=step, description=line)
        due = time.monotonic() - self.last_line >= SECONDS_BETWEEN_LINES or step == self.steps
        if self.bar.disable and due:
            self.last_line = time.monotonic()
            say(line)
        self.any_gradient |= metrics["grad_norm"] != 0
        if (
            "reward" in metrics
            and not self.any_gradient
            and step == min(STEPS_WITHOUT_SIGNAL, self.steps)
        ):
            say("Nothing has been learnt so far: no prompt's completions differed in reward.")

    def show_validation(self, step: int, result: Findings, is_last: bool) -> None:
        score = _number(result.metrics[self.headline])
        self.before = self.before or result
        if is_last and step < self.steps:
            say(f"Stopping early, at step {step}: the held-out score has stopped improving.")
        if not is_last:
            say(f"Held-out {self.label} at step {step}: {score}")
            return
        pairs = zip(self.before.completions[:SHOWN_ANSWERS], result.completions, strict=False)
        for before, after in pairs:
            say(f"\n{excerpt(after['prompt'], *SHOWN_ENDS)}")
            for label, record in ("before", before), ("after ", after):
                reward = _number(record["reward"])
                say(f"  {label} (reward {reward}): {excerpt(record['completion'], *SHOWN_ENDS)}")
        first = _number(self.before.metrics.get(self.headline))
        say(f"\nHeld-out {self.label}: {first} before, {score} after")


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"
