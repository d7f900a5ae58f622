from strop.cli.parser import Call
from strop.garbage import collector_paused
from strop.options import parse_options
from strop.options.export import ExportOptions


def run(call: Call) -> None:
    options = parse_options(ExportOptions, call.options, call.config)
    with collector_paused():
        from strop.inference.export import run_export

    run_export(options)
