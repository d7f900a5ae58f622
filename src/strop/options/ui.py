"""`strop ui`: where it listens, and what its page may reach."""

from typing import Annotated

from pydantic import Field

from strop.options.base import OneOrMany, Options, PathText

Folder = Annotated[PathText, Field(min_length=1)]


class UiOptions(Options):
    """Web UI"""

    dataset_dir: Folder = "data"
    """The folder of datasets, with any `dataset_info.json`, and of files with rewards and tools."""
    runs_dir: Folder = "runs"
    """The folder of runs. Uploads, evaluations and exports go there too."""
    model_dir: Annotated[list[Folder], OneOrMany] = []
    """Folders of local models."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Any but loopback needs `password`."""
    port: Annotated[int, Field(ge=0, le=65535)] = 7860
    """0 takes a free one."""
    password: Annotated[str | None, Field(min_length=1, repr=False, coerce_numbers_to_str=True)] = (
        None
    )
    """What the browser asks for, with any user name. By default, the variable STROP_UI_PASSWORD,
    which other users of the machine can't see."""
    allow_code: bool = False
    """Let the page use options that can run any code or open any file: `trust_remote_code`, the
    reward `code_tests`, and arguments that are passed through to an engine."""
