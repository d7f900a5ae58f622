"""OpenAI's API over HTTP. The calling thread runs the model, and another talks to clients."""

import signal
from contextlib import suppress

from strop.garbage import collector_paused
from strop.options.serving import ServeOptions
from strop.server.address import api_key, listen

__all__ = ["serve"]


def serve(options: ServeOptions) -> None:
    """Returns after Ctrl-C or SIGTERM."""
    key = api_key(options)
    with listen(options.host, options.port) as listener, suppress(KeyboardInterrupt):
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.default_int_handler)
        with collector_paused():
            from strop.server.launch import launch  # slow, so a bad address is reported first

        launch(options, listener, key)
