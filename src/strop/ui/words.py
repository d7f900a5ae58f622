"""English and Chinese. `chinese.json` has a translation for each English text."""

import json
from pathlib import Path
from typing import Any

from strop.ui.markup import Html, escaped, tag

CHINESE: dict[str, str] = json.loads(Path(__file__).with_name("chinese.json").read_bytes())


def translated(english: str, language: str) -> str:
    return CHINESE.get(english, english) if language == "zh" else english


def t(english: str, **values: Any) -> Html:
    """The text in both languages. The page's style shows one, so a switch needs no request."""

    def written(language: str) -> Html:
        parts = translated(english, language).split("`")
        texts = (part.format(**values) if values else part for part in parts)
        return escaped(tag("code", text) if i % 2 else text for i, text in enumerate(texts))

    return escaped(tag(f"span.{language}", written(language)) for language in ("en", "zh"))
