import json

import pytest

from strop.options.ui import UiOptions
from strop.ui.folders import Folders
from support import sums, write_rows


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "data/more", "private":
        (tmp_path / name).mkdir(parents=True)
        write_rows(tmp_path / name / "rows.jsonl", sums(3))
        (tmp_path / name / "rewards.py").touch()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps({"listed": {"file_name": "more"}}))
    return Folders(UiOptions())
