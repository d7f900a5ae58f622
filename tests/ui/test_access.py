import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from strop.cli import main
from strop.ui.guard import Guard

HERE = "http://127.0.0.1:7860"


def status(password, auth=None, **headers):
    client = TestClient(Guard(PlainTextResponse("page"), password), base_url=HERE)
    return client.get("/any/route", auth=auth, headers=headers).status_code


def test_without_a_password_only_the_page_itself_on_loopback_gets_in():
    assert status(None) == status(None, origin=HERE) == status(None, host="localhost:1") == 200
    assert status(None, host="site.test") == status(None, origin="http://127.0.0.1:8000") == 403
    assert status(None, origin="null") == 403


def test_with_a_password_every_route_needs_it():
    assert status("密: x", ("anyone", "密: x"), host="site.test") == 200
    assert status("x") == status("x", ("x", "y")) == status("x", authorization="Basic !") == 401
    assert status("x", ("anyone", "x"), origin="http://site.test") == 403


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "Give it a password"),
        (["--port", "0", "--model_dir", "nowhere"], "There is no folder at"),
    ],
)
def test_a_bad_start_is_refused(folders, capsys, flags, message):
    assert main(["ui", *flags]) == 2
    assert message in capsys.readouterr().err
