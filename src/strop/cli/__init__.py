"""The `strop` command. It parses, calls the layers above, and shows the result."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from strop.cli.parser import Command, parse_command
from strop.console import say
from strop.errors import NO_MEMORY, StropError, first_line
from strop.options import DataOptions, TrainOptions
from strop.options.export import ExportOptions
from strop.options.inference import ChatOptions, EvalOptions, InferOptions
from strop.options.rollout import RolloutServerOptions
from strop.options.serving import ServeOptions
from strop.options.ui import UiOptions

# Each is run by the module of its name, which is imported only then: `--help` must stay quick.
COMMANDS = {
    "train": Command("Train a model.", TrainOptions, {"json": "Print dry_run's report as JSON."}),
    "data": Command(
        "Show what would be trained on.",
        DataOptions,
        switches={
            "json": "Print one line per sample: row, input_ids and labels (-100 for no loss).",
            "summary": "Print the report as JSON, with its first problems only.",
        },
    ),
    "infer": Command(
        "Run a model on every row of a dataset, or chat if there is none.", InferOptions
    ),
    "eval": Command(
        "Score a model on a dataset.", EvalOptions, switches={"json": "Print the report as JSON."}
    ),
    "chat": Command("Talk to a model.", ChatOptions),
    "serve": Command("Serve a model with OpenAI's API.", ServeOptions),
    "rollout": Command("Run an engine for a trainer elsewhere.", RolloutServerOptions),
    "export": Command("Write a merged, standalone model.", ExportOptions),
    "ui": Command("Open the web UI.", UiOptions),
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
        pass
    except OSError as error:  # any path may turn out to be forbidden, or on a full disk
        place = f"{error.filename}: " if error.filename else ""
        cause = error.strerror or first_line(error)
        say(f"strop: {place}{cause}. Check the path, its permissions and the disk's free space.")
        return 2
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not NO_MEMORY.search(str(error)):
            raise
        say(
            "strop: Out of memory. Lower kv_cache_tokens or max_batch_size if a model generates, "
            f"or use a smaller model. ({first_line(error):.200})"
        )
        return 2
    finally:
        _drop_unwritable_output()
    return 0


def _run(arguments: list[str]) -> None:
    call = parse_command(COMMANDS, arguments)
    importlib.import_module(f"strop.cli.{call.name}").run(call)
    print(end="", flush=True)  # while a failure can still be reported


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, and complain."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
