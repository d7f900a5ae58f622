"""Where the server listens."""

import errno
import os
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from strop.errors import StropError
from strop.options.serving import ListenOptions

BACKLOG = 2048


def is_loopback(host: str) -> bool:
    """Other names are not looked up, since whoever owns one decides where it points."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def api_key(options: ListenOptions) -> str | None:
    key = (options.api_key or os.environ.get("STROP_API_KEY", "")).strip()
    if not key and not is_loopback(options.host):
        raise StropError(
            f"Other machines could reach a server on {options.host}. "
            "Give it an API key, in STROP_API_KEY or with --api_key."
        )
    return key or None


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StropError(f"The port {port} is in use. Choose another with --port.") from None
        raise StropError(f"Can't listen on {host}, port {port}: {error.strerror}.") from None
    # Connections inherit this. Without it, a token's chunk may wait for the one after it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
