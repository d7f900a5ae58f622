"""Datasets on the Hugging Face Hub."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from strop.data.layouts import Spelling
from strop.data.reading.files import SUFFIXES, kind_of, read_file
from strop.data.reading.row import Row
from strop.errors import StropError, install_hint
from strop.options.base import TableRow


def read_hub(
    name: str, subset: str | None, split: str, folder: str | None, spelling: Spelling
) -> Iterator[Row]:
    if not find_spec("datasets"):
        raise StropError(
            f"There is no file {name}. The Hub needs the library datasets. {install_hint('hub')}"
        )
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, subset, data_dir=folder)
        splits = builder.config.data_files or builder.info.splits or {}
        if split not in splits:
            raise StropError(
                f"{name} has no split '{split}'. Add @ and one of: {', '.join(map(str, splits))}."
            )
        files = (builder.config.data_files or {}).get(split, [])
        if files and all(kind_of(file) in SUFFIXES for file in files):
            # Read as local files are: `datasets` would retype cells and fill in others' keys.
            for file in files:
                path, inner_name = _download(file)
                yield from read_file(path, spelling, f"{name}/{inner_name}")
        else:
            for number, cells in enumerate(_table(name, subset, split, folder)):
                yield Row(f"{name}@{split}, row {number}", TableRow(cells))
    except StropError:
        raise
    except Exception as error:  # the library and the network fail in many ways
        cause = " ".join(str(error).partition("Example of usage")[0].split())
        hint = f" Choose one as {name}:SUBSET." if "Config name" in cause else ""
        raise StropError(
            f"{name} is not a file, and can't be read from the Hub: {cause:.400}{hint}"
        ) from error


def _download(address: str) -> tuple[Path, str]:
    from huggingface_hub import HfFileSystem, hf_hub_download

    file: Any = HfFileSystem().resolve_path(address)
    path = hf_hub_download(
        file.repo_id, file.path_in_repo, repo_type="dataset", revision=file.revision
    )
    return Path(path), file.path_in_repo


def _table(name: str, subset: str | None, split: str, folder: str | None) -> Any:
    import datasets

    return datasets.load_dataset(name, subset, data_dir=folder, split=split)
