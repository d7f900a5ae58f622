from strop.cli.parser import Call
from strop.options import parse_options
from strop.options.rollout import RolloutServerOptions
from strop.server.rollout import serve_rollouts


def run(call: Call) -> None:
    serve_rollouts(parse_options(RolloutServerOptions, call.options, call.config))
