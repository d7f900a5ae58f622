"""LLaMA-Factory's dataset_info.json. An entry is looked at only when it is used."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from strop.data.layouts.columns import Spelling
from strop.data.layouts.messages import CALL, Tags
from strop.data.reading.files import CATALOG
from strop.errors import StropError, first_line
from strop.limits import load_json, read_small
from strop.paths import exists

_ONLY_IF_DECLARED = ("system", "system_prompt", "history", "tools")
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": CALL,
}


class Entry(BaseModel):
    model_config = ConfigDict(defer_build=True)

    file_name: str | None = None
    hf_hub_url: str | None = None
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    num_samples: PositiveInt | None = None
    formatting: Literal["alpaca", "sharegpt", "openai"] = "alpaca"
    ranking: bool | None = None
    columns: dict[str, str | None] = {}
    tags: dict[str, str | None] = {}

    @property
    def spelling(self) -> Spelling:
        columns = {meaning: name for meaning, name in self.columns.items() if name}
        # There, `query` is what follows the prompt.
        ours = {"prompt": "instruction", "query": "input"} if "query" in columns else {}
        tags = {tag: name for tag, name in self.tags.items() if name}
        return Spelling(
            dict.fromkeys(_ONLY_IF_DECLARED)
            | {name: ours.get(meaning, meaning) for meaning, name in columns.items()},
            Tags(
                tags.get("role_tag", Tags.role),
                tags.get("content_tag", Tags.content),
                {tags[tag]: role for tag, role in _ROLE_TAGS.items() if tag in tags},
            ),
        )


def read_catalog(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none."""
    path = folder / CATALOG
    try:
        catalog = load_json(read_small(path)) if exists(path) else {}
    except (OSError, ValueError) as error:
        raise StropError(f"Can't read {path}: {first_line(error)}.") from None
    if not isinstance(catalog, dict):
        raise StropError(f"{path} should hold an object with an entry for each dataset.")
    return catalog


def check_entry(name: str, written: Any, stage: str) -> Entry:
    what = f"The entry '{name}' of {CATALOG}"
    try:
        entry = Entry.model_validate(written)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise StropError(f"{what} is not valid: {where}: {problem['msg']}.") from None
    if not entry.file_name and not entry.hf_hub_url:
        raise StropError(f"{what} needs file_name or hf_hub_url, but has: {', '.join(written)}.")
    if entry.ranking is False and stage in ("rm", "dpo"):
        raise StropError(f"{what} says that it is no ranking, so stage {stage} can't use it.")
    return entry
