"""The `strop` command. It parses, calls the layers above, and shows the result."""

import io
import os
import sys
from collections.abc import Sequence

from strop.cli.parser import Command, parse_command
from strop.console import say
from strop.errors import StropError
from strop.options import DataOptions, TrainOptions, parse_options

COMMANDS = {
    "train": Command("Train a model.", TrainOptions),
    "data": Command(
        "Show what would be trained on.",
        DataOptions,
        switches={
            "json": "Print one line per sample: row, input_ids and labels (-100 for no loss)."
        },
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the data's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(sys.argv[1:] if arguments is None else list(arguments))
    except StropError as error:
        say(f"strop: {error}")
        return 2
    except KeyboardInterrupt as stop:
        say("strop: stopped.")
        return 128 + getattr(stop, "signal_number", 2)
    except BrokenPipeError:  # as in `strop data --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _run(arguments: list[str]) -> None:
    call = parse_command(COMMANDS, arguments)
    if call.name == "train":
        from strop.runs.resuming import parse_training
        from strop.training import run_training

        run_training(parse_training(call.options, call.config))
    else:
        from strop.cli.data import show_data

        show_data(parse_options(DataOptions, call.options, call.config), "json" in call.switches)
