"""Times the same jobs from Python, from the command and from the web UI, from start to end."""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import Any

from playwright.sync_api import expect

from environments import QUIET, common_parser

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browsing import Visitor, chromium, web_ui

Options = dict[str, Any]
REWARD = "def letters(completions, **_):\n    return [len(set(c)) for c in completions]\n"
NUMBERS = count()


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the work of each job")
    arguments = parser.parse_args()
    os.environ.update(QUIET)
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name), arguments.data, arguments.model, arguments.scale)
        print("| Job | Python, s | Command, s | Web UI, s |\n|---|--:|--:|--:|")
        with web_ui(folder, "--model_dir", "models") as ui, chromium() as browser:
            for title, job in jobs(arguments.scale).items():
                times = [from_python(folder, *job), from_the_command(folder, *job)]
                times.append(from_the_page(visitor := Visitor(browser, ui.url), *job))
                visitor.page.close()
                print(f"| `{title}` |", *(f"{one:.1f} |" for one in times), flush=True)


def jobs(scale: int) -> dict[str, tuple[str, Options]]:
    training = {"model": "models/base", "dataset": "data/rows.jsonl", "max_steps": 1}
    sampling = {"max_completion_length": 16 * scale, "reward_funcs": "data/rewards.py:letters"}
    return {
        "sft": ("train", training | {"stage": "sft", "batch_size": 16, "max_steps": scale}),
        "grpo": ("train", training | {"stage": "grpo", "batch_size": 2} | sampling),
        "eval": ("eval", {"model": "runs/tuned"}),
        "export": ("export", {"model": "runs/tuned"}),
    }


def prepare(folder: Path, data: Path, model: str, scale: int) -> None:
    """It ends with runs that compile the kernels, and leave a model to evaluate and export."""
    from huggingface_hub import snapshot_download  # it reads its variables on import

    (folder / "data").mkdir()
    rows = data.read_bytes().splitlines()[: 64 * scale]
    (folder / "data/rows.jsonl").write_bytes(b"\n".join(rows))
    (folder / "data/rewards.py").write_text(REWARD)
    files = ["*.json", "*.safetensors", "*.txt"]
    snapshot_download(model, allow_patterns=files, local_dir=folder / "models/base")
    from_the_command(folder, *jobs(1)["grpo"])
    kept = {"val_size": 8 * scale, "output_dir": "runs/tuned"}
    from_the_command(folder, "train", jobs(1)["sft"][1] | kept)


def from_python(folder: Path, command: str, options: Options) -> float:
    function = "evaluate" if command == "eval" else command
    return _timed(folder, "-c", f"import strop; strop.{function}(**{json.dumps(_placed(options))})")


def from_the_command(folder: Path, command: str, options: Options) -> float:
    flags = [f"--{name}={value}" for name, value in _placed(options).items()]
    return _timed(folder, "-m", "strop", command, *flags)


def from_the_page(visitor: Visitor, command: str, options: Options) -> float:
    """From the click until the page says that the job has finished."""
    if command == "train":
        _fill_in_training(visitor, options)
        button, board = visitor.page.get_by_role("button", name="Start").first, "train-progress"
    else:
        visitor.tab("Evaluate" if command == "eval" else "Export")
        visitor.pick(f"{command}-model", "tuned")
        button = visitor.at(f"{command}-start")
        board = "evaluations" if command == "eval" else "exports"
    badge, started = visitor.at(board).locator(".badge").first, time.perf_counter()
    button.click()
    expect(badge).to_have_attribute("data-state", "running")
    script = "board => document.querySelector(`#${board} .badge`)?.dataset.state == 'finished'"
    visitor.page.wait_for_function(script, arg=board)
    return time.perf_counter() - started


def _fill_in_training(visitor: Visitor, options: Options) -> None:
    for name in "stage", "model", "dataset":
        visitor.pick(f"train-{name}", Path(options[name]).name)
    visitor.fill("train", max_steps=options["max_steps"], batch_size=options["batch_size"])
    if options["stage"] == "grpo":
        visitor.unfold("Rollout")
        visitor.fill("train", max_completion_length=options["max_completion_length"])
        (rewards := visitor.box("train-reward_funcs")).press("Backspace")  # removes the default
        rewards.fill(Path(options["reward_funcs"]).name)
        rewards.press("Enter")
        rewards.blur()


def _placed(options: Options) -> Options:
    return {"output_dir": f"results/{next(NUMBERS)}"} | options


def _timed(folder: Path, *arguments: str) -> float:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
