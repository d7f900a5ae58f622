"""The real `datasets` and `huggingface_hub` clients, against a stand-in for the Hub on loopback."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow
import pytest
from pyarrow import parquet

from support import sums

COMMIT = "a" * 40
CARD = {
    "configs": [
        {"config_name": "typed", "data_files": [{"split": "train", "path": "typed.csv"}]},
        {"config_name": "main", "data_files": [{"split": "test", "path": "main.parquet"}]},
    ]
}
PROGRAM = """
import json, sys, datasets
from strop import StropError
from strop.data.reading import find_origins
from strop.options import DataOptions
datasets.config.USE_PARQUET_EXPORT = False  # that would ask another host
for name in sys.argv[1:]:
    try:
        (origin,) = find_origins(DataOptions(model="m", dataset=name))
        print(json.dumps([row.cells for row in origin.rows()]))
    except StropError as error:
        print(json.dumps(str(error)))
"""
FINDER = """
import json, sys
from strop import StropError
from strop.runs.source import find_file
for name in sys.argv[1:]:
    try:
        print(json.dumps(bool(find_file("team/sums", name))))
    except StropError as error:
        print(json.dumps(str(error)))
"""


def repository():
    table = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(sums(2)), table)
    return {
        "README.md": f"---\n{json.dumps(CARD)}\n---\n".encode(),
        "typed.csv": b"question,answer\nNA,007\n",
        "main.parquet": table.getvalue(),
        "config.json": b"{}",
    }


class Hub(BaseHTTPRequestHandler):
    files = repository()
    asked, failures = (), ()

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        name = path.rpartition("/")[2]
        Hub.asked += (name,)
        if status := next((status for end, status in self.failures if path.endswith(end)), None):
            self.send(status, b"")
        elif "/team/sums" not in path:
            self.send(404, b"", **{"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path and name in self.files:
            self.send(200, self.files[name], ETag=hashlib.sha1(self.files[name]).hexdigest())
        elif "/resolve/" in path or ("/tree/" in path and name not in ("main", COMMIT)):
            self.send(404, b"", **{"X-Error-Code": "EntryNotFound"})
        elif "/tree/" in path or "/paths-info/" in path:
            wanted = parse_qs(body).get("paths", self.files)
            sizes = {name: len(self.files[name]) for name in wanted if name in self.files}
            listed = [{"type": "file", "path": n, "size": s, "oid": n} for n, s in sizes.items()]
            self.send(200, json.dumps(listed).encode())
        else:
            siblings = [{"rfilename": name} for name in self.files]
            self.send(
                200, json.dumps({"id": "team/sums", "sha": COMMIT, "siblings": siblings}).encode()
            )

    do_GET = do_HEAD = do_POST = answer

    def send(self, status, content, **headers):
        self.send_response(status)
        for name, value in (
            headers | {"Content-Length": len(content), "X-Repo-Commit": COMMIT}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def output_of(program, arguments, hub, home, **more):
    settings = {
        "HF_ENDPOINT": hub,
        "HF_HOME": str(home),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command, environment = [sys.executable, "-c", program, *arguments], os.environ | settings | more
    result = subprocess.run(command, env=environment, capture_output=True, check=True)
    return list(map(json.loads, result.stdout.splitlines()))


def test_a_models_file_is_asked_for_once_if_it_has_it_and_is_then_found_offline(hub, tmp_path):
    names, expected = ["typed.csv", "strop.json", "typed.csv"], [True, False, True]
    Hub.asked = ()
    assert output_of(FINDER, names, hub, tmp_path) == expected
    assert Hub.asked.count("typed.csv") == 2  # its headers, and its content
    assert "strop.json" not in Hub.asked
    assert output_of(FINDER, names, hub, tmp_path, HF_HUB_OFFLINE="1") == expected


def test_a_failed_request_is_not_a_missing_file(hub, tmp_path, monkeypatch):
    def found(failure, *names):
        monkeypatch.setattr(Hub, "failures", [failure])
        return output_of(FINDER, names, hub, tmp_path)

    for failure in ("", 503), ("typed.csv", 403):
        assert found(failure, "typed.csv")[0].startswith("Can't load the model team/sums: ")
    without_listing = "/team/sums", 500
    assert found(without_listing, "config.json", "strop.json", "typed.csv") == [True, False, True]
    assert found(("", 503), "strop.json", "typed.csv") == [False, True]  # now from the cache


def test_a_misspelt_run_is_not_blamed_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Hub, "failures", [("", 503)])
    (tmp_path / "team/sum").mkdir(parents=True)
    (message,) = output_of(FINDER, ["config.json"], hub, tmp_path)
    assert "there is no such folder. Did you mean 'team/sum'?" in message


def test_subsets_splits_and_mistakes(hub, tmp_path):
    names = ["team/sums:typed", "team/sums:main@test", "team/sums:main", "team/sums", "team/none"]
    typed, main, no_split, no_subset, absent = output_of(PROGRAM, names, hub, tmp_path)
    assert typed == [{"question": "NA", "answer": "007"}]
    assert main == sums(2)
    assert "no split 'train'. Add @ and one of: test" in no_split
    assert "typed" in no_subset
    assert "team/none is not a file, and can't be read from the Hub" in absent
