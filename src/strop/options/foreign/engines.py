"""Keys that choose the engine, and say where its server is."""

from urllib.parse import urlsplit

from strop.errors import StropError
from strop.options.foreign.settings import Settings, as_list, plain, truth


def choose_engine(settings: Settings) -> None:
    _server_address(settings)
    if not (use := settings.pop("use_vllm", None)):
        return
    if truth(use):
        settings.put("infer_backend", use.giving("vllm"))
        return
    if settings.value("infer_backend") == "vllm":
        settings.put("infer_backend", use.giving("auto"))
    if plain(settings.value("vllm_mode")) == "server":
        settings["unused_vllm_mode"] = settings.pop("vllm_mode")  # to be listed


def _server_address(settings: Settings) -> None:
    """ms-swift takes lists of servers. A URL wins over a host and a port, as it does there."""
    for name in filter(settings.__contains__, ("vllm_server_host", "vllm_server_port")):
        settings[name] = settings[name].giving(_only(settings, name))
    if "vllm_server_base_url" not in settings:
        return
    written, url = str(_only(settings, "vllm_server_base_url")), settings["vllm_server_base_url"]
    try:
        parts = urlsplit(written)
        host, port = parts.hostname, parts.port or 80
        is_plain = parts.scheme == "http" and host and parts.path in ("", "/")
    except ValueError:
        is_plain = False
    if not is_plain:
        raise StropError(f"{url.key} should have the form http://host:port, not {written!r:.80}.")
    del settings["vllm_server_base_url"]
    for name, value in ("vllm_server_host", host), ("vllm_server_port", port):
        if settings.get(name, url).level <= url.level:
            settings[name] = url.giving(value)


def _only(settings: Settings, name: str) -> object:
    if len(values := as_list(settings[name].value)) != 1:
        raise StropError(
            f"{settings[name].key} names {len(values)} servers, and Strop samples from one. "
            "Give that one a larger vllm_data_parallel_size."
        )
    return values[0]
