"""The web UI. It starts jobs and reads their folders, and so holds no state of theirs."""

import os
import signal
import socket
import tempfile
from contextlib import suppress
from importlib.util import find_spec

from strop.console import say
from strop.errors import StropError, install_hint
from strop.options.ui import UiOptions
from strop.server.address import is_loopback, listen, url_of

__all__ = ["serve_ui"]

PASSWORD_VARIABLE = "STROP_UI_PASSWORD"


def serve_ui(options: UiOptions) -> None:
    """Returns after Ctrl-C or SIGTERM. Jobs go on."""
    if not find_spec("gradio"):
        raise StropError(f"The web UI needs Gradio. {install_hint('ui')}")
    inherited = os.environ.pop(PASSWORD_VARIABLE, None)  # jobs have no use for it
    if not (password := options.password or inherited) and not is_loopback(options.host):
        raise StropError(
            f"Other machines could reach a page on {options.host}. "
            f"Give it a password, in {PASSWORD_VARIABLE} or with --password."
        )
    with (
        listen(options.host, options.port) as listener,
        tempfile.TemporaryDirectory(prefix="strop-ui-") as files,
        suppress(KeyboardInterrupt),
    ):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # Gradio serves whatever is in these folders, and its default one is shared by all users.
        os.environ.update(
            GRADIO_TEMP_DIR=files, GRADIO_ALLOWED_PATHS="", GRADIO_ANALYTICS_ENABLED="False"
        )
        _serve(options, listener, password)


def _serve(options: UiOptions, listener: socket.socket, password: str | None) -> None:
    from strop.server.http import http_server
    from strop.ui.folders import Folders
    from strop.ui.guard import Guard
    from strop.ui.page import build_app

    folders = Folders(options)
    server = http_server(Guard(build_app(folders), password), has_lifespan=True)
    say(f"Datasets are in {folders.datasets}, and runs in {folders.runs}")
    say(f"The web UI is at {url_of(listener)}")
    server.run([listener.dup()])
