from strop.cli.parser import Call
from strop.runs.resuming import parse_training


def run(call: Call) -> None:
    options = parse_training(call.options, call.config)
    from strop.training import run_training

    run_training(options)
