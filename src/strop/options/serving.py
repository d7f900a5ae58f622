"""Where the server listens, what it serves, and how much it takes on."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from strop.options.base import OneOrMany, Options
from strop.options.foreign.settings import as_list
from strop.options.tasks import TaskOptions


class ListenOptions(Options):
    """Server"""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Any but loopback needs `api_key`."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """0 takes a free one."""
    api_key: Annotated[str | None, Field(min_length=1, repr=False)] = None
    """What clients must send as their bearer token. By default, the variable STROP_API_KEY, which
    other users of the machine can't see."""
    max_queue_size: PositiveInt = 1024
    """The most requests, and the most completions, that may wait or run. Others get a 429."""
    max_body_bytes: PositiveInt = 2**22
    """A larger request gets a 413."""


class ServeOptions(ListenOptions, TaskOptions):
    """Served models"""

    served_model_name: Annotated[str, Field(min_length=1)] | None = None
    """What requests call the model. By default, `model` as it is written."""
    adapters: Annotated[list[str], OneOrMany] = []
    """Adapters or run folders to serve beside the model, each as `name=path`. A request chooses one
    by its `model`."""

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def named_adapters(self) -> dict[str, str]:
        pairs = (entry.split("=", 1) for entry in self.adapters)
        return {name: str(Path(path).expanduser()) if "~" in path else path for name, path in pairs}

    @model_validator(mode="before")
    @classmethod
    def _lone_adapter(cls, values: dict[str, Any]) -> dict[str, Any]:
        """In ms-swift, `--adapters path` serves that adapter as the model."""
        entries = as_list(values.get("adapters"))
        if len(entries) != 1 or "=" in str(entries[0]) or values.get("adapter"):
            return values
        return values | {"adapters": [], "adapter" if "model" in values else "model": entries[0]}

    @model_validator(mode="after")
    def _adapters_have_names(self) -> Self:
        taken = {self.name}
        for entry in self.adapters:
            name, _, path = entry.partition("=")
            if not (name and path):
                raise ValueError(f"adapters should each be name=path, not {entry!r}")
            if name in taken:
                raise ValueError(f"adapters gives the name {name!r} to a second model")
            taken.add(name)
        return self
