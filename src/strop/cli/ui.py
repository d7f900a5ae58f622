from strop.cli.parser import Call
from strop.options import parse_options
from strop.options.ui import UiOptions
from strop.ui import serve_ui


def run(call: Call) -> None:
    serve_ui(parse_options(UiOptions, call.options, call.config))
