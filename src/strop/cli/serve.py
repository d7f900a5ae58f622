from strop.cli.parser import Call
from strop.options import parse_options
from strop.options.serving import ServeOptions
from strop.server import serve


def run(call: Call) -> None:
    serve(parse_options(ServeOptions, call.options, call.config))
