"""Times the web UI in Chromium, on a run of 100,000 steps with 1 GB of completions."""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import expect

from strop.runs.folder import COMPLETIONS, METRICS
from strop.runs.writer import RunWriter

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browsing import Visitor, chromium, web_ui

STEPS, PROMPTS, SAMPLES, ROWS = 100_000, 2, 8, 50_000
CURVES = "loss reward kl completion_length entropy grad_norm learning_rate tokens seconds"
RARE_TEXT = "Found only in the last step"


def write_run(folder: Path, rows: list[dict[str, str]]) -> None:
    def completions():
        for step in range(1, STEPS + 1):
            for row in (number % ROWS for number in range(PROMPTS * step, PROMPTS * (step + 1))):
                for sample in range(SAMPLES):
                    text = random.choice(rows)["answer"] + RARE_TEXT * (step == STEPS)
                    place = {"step": step, "row": row, "sample": sample}
                    texts = {"prompt": rows[row % len(rows)]["question"], "completion": text}
                    yield place | texts | {"reward": sample % 2, "advantage": sample % 2 - 0.5}

    def metrics(step: int) -> dict[str, float]:
        return {"step": step} | {name: random.random() + step / STEPS for name in CURVES.split()}

    with RunWriter(folder) as writer:
        writer.write_config({"stage": "grpo", "model": "none"})
        writer.append(METRICS, map(metrics, range(1, STEPS + 1)))
        writer.append(COMPLETIONS, completions())
        writer.update_status(step=STEPS, max_steps=STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines of `question` and `answer`")
    rows = list(map(json.loads, parser.parse_args().data.read_bytes().splitlines()))
    with tempfile.TemporaryDirectory() as name:
        write_run(run := Path(name, "runs/large"), rows)
        print(f"{(run / COMPLETIONS).stat().st_size / 1e9:.2f} GB of completions")
        with web_ui(Path(name)) as ui, chromium() as browser:
            started = time.perf_counter()
            visitor = Visitor(browser, ui.url)
            print(f"| Loading the page | {time.perf_counter() - started:.2f} |")

            def timed(title: str, act: Callable[[], None], selector: str, text: str) -> None:
                visitor.page.wait_for_timeout(1000)
                started = time.perf_counter()
                act()
                script = (
                    "([where, text]) => document.querySelector(where)?.textContent.includes(text)"
                )
                visitor.page.wait_for_function(script, arg=[selector, text])
                print(f"| {title} | {time.perf_counter() - started:.2f} |", flush=True)

            def typing(box: str, text: str) -> Callable[[], None]:
                return lambda: visitor.box(f"rollouts-{box}").fill(text)

            timed("Its curves", lambda: visitor.tab("Runs"), "#run-details .charts", "Reward")
            timed("Its last rollouts", lambda: visitor.tab("Rollouts"), "#rollouts", "Step 100000")
            timed("Another step", typing("step", "31416"), "#rollouts", "Step 31416 of")
            timed("One prompt through training", typing("row", "77"), "#rollouts", "Row 77 through")
            timed(
                "A search of all completions", typing("search", RARE_TEXT), "#rollouts", RARE_TEXT
            )
            expect(visitor.page.locator("#rollouts .group")).to_have_count(PROMPTS)


if __name__ == "__main__":
    main()
