from typing import Any, NamedTuple


class Row(NamedTuple):
    place: str  # for messages: the file and line
    cells: dict[str, Any]
    flaw: str | None = None  # why it could not be read. The rows after it still can.
