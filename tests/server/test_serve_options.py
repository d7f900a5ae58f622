import socket

import pytest

from strop import StropError
from strop.cli import main
from strop.options import parse_options
from strop.options.serving import ServeOptions
from strop.server.address import api_key


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("STROP_API_KEY", raising=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1", "localhost.example"])
def test_any_address_but_loopback_needs_a_key(host, monkeypatch, capsys):
    monkeypatch.setattr("strop.server.listen", lambda *_: pytest.fail("It went on to listen."))
    assert main(["serve", "--model", "absent", "--host", host]) == 2
    assert "Give it an API key" in capsys.readouterr().err
    monkeypatch.setenv("STROP_API_KEY", " ")
    with pytest.raises(StropError, match="API key"):
        api_key(ServeOptions(model="-", host=host))
    monkeypatch.setenv("STROP_API_KEY", "one")
    assert api_key(ServeOptions(model="-", host=host)) == "one"
    assert api_key(ServeOptions(model="-", host=host, api_key="two")) == "two"


def test_a_port_in_use_is_reported_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "--model", "./absent", "--port", str(port)]) == 2
    assert f"The port {port} is in use" in capsys.readouterr().err


def test_adapters_have_names_of_their_own():
    def parsed(*adapters, **values):
        return parse_options(ServeOptions, {"adapters": list(adapters), **values})

    assert parsed("a=x", "b=y=z", model="m").named_adapters == {"a": "x", "b": "y=z"}
    assert (parsed("x", model="m").adapter, parsed("x").model) == ("x", "x")
    for adapters in ("x", "y"), ("a=",), ("a=x", "a=y"), ("m=x",):
        with pytest.raises(StropError, match="adapters"):
            parsed(*adapters, model="m")
