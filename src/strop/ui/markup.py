"""HTML in which any string is text, unless it was built here."""

import html
from collections.abc import Iterable
from typing import Any


class Html(str):
    pass


def escaped(part: Any) -> Html:
    """Lists are joined, and None and False give nothing."""
    if isinstance(part, Html):
        return part
    if isinstance(part, Iterable) and not isinstance(part, str):
        return Html("".join(map(escaped, part)))
    text = "" if part is None or part is False else str(part).encode(errors="replace").decode()
    return Html(html.escape(text))


def tag(name: str, *children: Any, **attributes: Any) -> Html:
    """`name` may have classes after it, as in `div.card`. In attributes, `_` stands for `-`."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes) or None}
    written = "".join(
        f' {key.replace("_", "-")}="{escaped(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{escaped(children)}</{name}>")


def table(head: Iterable[Any], rows: Iterable[Iterable[Any]]) -> Html:
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    first = tag("thead", tag("tr", (tag("th", cell) for cell in head)))
    return tag("div.table", tag("table", first, tag("tbody", body)))


def button(label: Any, action: str, subject: Any, style: str = "action") -> Html:
    """See `widgets.Board`."""
    return tag(f"button.{style}", label, data_action=action, data_subject=subject)


def figures(pairs: Iterable[tuple[Any, Any]]) -> Html:
    cells = (tag("div", tag("small", name), tag("strong", value)) for name, value in pairs)
    return tag("div.figures", cells)


def notice(*parts: Any, kind: str = "hint") -> Html:
    """`kind` is hint, warning or problem."""
    return tag(f"p.notice.{kind}", parts, role="alert" if kind == "problem" else None)


def number(value: float | None) -> str:
    if value is None or value != value:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
