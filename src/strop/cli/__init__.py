"""The `strop` command. It parses, calls the layers above, and shows the result."""

import io
import os
import sys
from collections.abc import Sequence

from strop.cli.parser import Command, parse_command
from strop.console import say
from strop.errors import StropError
from strop.options import DataOptions, TrainOptions, parse_options
from strop.options.parsing import read_config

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
    except KeyboardInterrupt:
        say("strop: stopped.")
        return 130
    except BrokenPipeError:  # as in `strop data --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _run(arguments: list[str]) -> None:
    call = parse_command(COMMANDS, arguments)
    if call.name == "train":
        from strop.training import run_training

        run_training(parse_options(TrainOptions, call.options, call.config))
    else:
        from strop.cli.data import show_data

        # A training config works here too: only its data options are read.
        config = read_config(call.config) if call.config else {}
        irrelevant = TrainOptions.model_fields.keys() - DataOptions.model_fields.keys()
        values = {name: value for name, value in config.items() if name not in irrelevant}
        show_data(parse_options(DataOptions, values | call.options), "json" in call.switches)
