"""What all groups of options share."""

import errno
import inspect
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from strop.limits import load_json


class Options(BaseModel):
    """A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def applies(self, name: str) -> bool:
        marks = type(self).model_fields[name].metadata
        conditions = [mark for mark in marks if isinstance(mark, OnlyFor)]
        return all(getattr(self, mark.option, mark.values[0]) in mark.values for mark in conditions)


def option_groups(schema: type[Options]) -> list[tuple[str, list[str]]]:
    """Options by the class that first declares them, under the first line of its docstring."""
    classes = [cls for cls in reversed(schema.__mro__) if issubclass(cls, Options)]
    first = {name: cls for cls in reversed(classes) for name in inspect.get_annotations(cls)}
    groups = [
        (cls.__doc__ or "", [name for name in inspect.get_annotations(cls) if first[name] is cls])
        for cls in classes
    ]
    return [(title.splitlines()[0], names) for title, names in groups if names]


class OnlyFor:
    """Marks an option that matters only when another has one of some values."""

    def __init__(self, option: str, *values: str) -> None:
        self.option, self.values = option, values


class TableRow(dict[str, Any]):
    """A row of a typed table, whose objects have the other rows' keys too, as nulls."""


def _expand_path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    path = os.path.expanduser(value)  # noqa: PTH111
    if "\0" in str(path):
        raise ValueError("should be a path without a null character")
    written = str(path).encode(errors="replace")
    if len(written) > 4000 or max(map(len, written.split(b"/"))) > 255:
        raise ValueError("should be a path that is not too long for a file system")
    try:
        Path(path).stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise ValueError("should be a path whose links do not form a loop") from None
    return path


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    many = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return list(value) if many else [value]


def _as_rows(value: Any) -> Any:
    if hasattr(value, "to_json") and hasattr(value, "iloc"):  # pandas, which marks gaps with NaN
        value = json.loads(value.to_json(orient="records", double_precision=15, date_format="iso"))
    elif hasattr(value, "features"):  # the `datasets` library
        value = map(TableRow, value)
    elif isinstance(value, Mapping) and any(hasattr(part, "features") for part in value.values()):
        raise ValueError('has several splits: pass one, as in dataset["train"]')
    return _as_list(value)


def _from_json(value: Any) -> Any:
    try:
        return load_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"should be a JSON object ({error})") from None


OneOrMany = BeforeValidator(_as_list)
Rows = BeforeValidator(_as_rows)
PathText = Annotated[str, BeforeValidator(_expand_path)]
FromJson = BeforeValidator(_from_json)
JsonObject = Annotated[dict[str, Any], FromJson]
