"""A prompt's completions, side by side."""

import json
import re
from statistics import fmean
from typing import Any

from strop.runs.completions import Group
from strop.runs.folder import Record
from strop.ui.markup import Html, button, escaped, number, tag
from strop.ui.words import t


def group_view(group: Group, sought: str = "", may_follow: bool = False) -> Html:
    first = group[0]
    rewards = [record["reward"] for record in group if record["reward"] is not None]
    head = [
        "step" in first and tag("strong", t("Step {step}", step=first["step"])),
        tag("strong", t("Row {row}", row=first["row"])),
        bool(rewards) and tag("span", t("mean reward {mean}", mean=number(fmean(rewards)))),
        "advantage" in first
        and not any(r["advantage"] for r in group)
        and tag("span.badge.stopped", t("no signal")),
        may_follow and button(t("Follow this prompt"), "follow", first["row"]),
    ]
    return tag(
        "section.card.group",
        tag("header", head),
        tag("div.prompt", conversation(first["prompt"], sought)),
        tag("div.completions", (_completion(record, sought) for record in group)),
    )


def conversation(content: Any, sought: str = "") -> Html:
    """Text, or messages."""
    if not isinstance(content, list):
        return tag("div.text", _marked(str(content), sought))
    return escaped(
        tag("div.turn", tag("small", m.get("role")), tag("div.text", _marked(_text_of(m), sought)))
        if isinstance(m, dict)
        else conversation(m, sought)
        for m in content
    )


def _completion(record: Record, sought: str) -> Html:
    advantage, parts = record.get("advantage"), record.get("rewards") or {}
    style = ".better" if (advantage or 0) > 0 else ".worse" if (advantage or 0) < 0 else ""
    head = [
        tag("strong", t("reward {value}", value=number(record["reward"]))),
        advantage is not None and tag("span", t("advantage {value}", value=f"{advantage:+.2f}")),
        record.get("finish_reason") == "length" and tag("span.badge.stopped", t("cut off")),
    ]
    each = " · ".join(f"{name} {number(value)}" for name, value in parts.items())
    return tag(
        f"article{style}",
        tag("header", head),
        len(parts) > 1 and tag("small", each),
        tag("div.body", conversation(record.get("messages") or record["completion"], sought)),
    )


def _text_of(message: Record) -> str:
    calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(
        map(str, filter(None, [message.get("reasoning_content"), message.get("content"), *calls]))
    )


def _marked(text: str, sought: str) -> Html:
    parts = re.split(f"({re.escape(sought)})", text, flags=re.IGNORECASE) if sought else [text]
    return escaped(tag("mark", part) if i % 2 else part for i, part in enumerate(parts))
