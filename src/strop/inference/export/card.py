"""The model card. It is made to be shared, so it names no path, dataset or system prompt."""

import re
from contextlib import suppress
from pathlib import Path

import yaml

from strop.inference.export.checking import Fidelity
from strop.inference.export.merging import origin_of
from strop.model.scores import Scoring
from strop.options.export import ExportOptions
from strop.runs.source import Source, run_of

_NAMES = "README.md", "MODEL_CARD.md"
_SIGNATURE = "<!-- Written by strop export. -->"
_SHOWN = "stage", "tuner_type", "learning_rate", "batch_size", "seed"


def is_own_card(path: Path) -> bool:
    with suppress(OSError):
        return path.name in _NAMES and _SIGNATURE.encode() in path.read_bytes()
    return False


def write_card(
    draft: Path, source: Source, options: ExportOptions, scoring: Scoring | None, report: Fidelity
) -> None:
    """Under a name that none of the user's own files has."""
    paths = [Path(options.output_dir, name) for name in _NAMES]
    if free := [path.name for path in paths if not path.exists() or is_own_card(path)]:
        (draft / free[0]).write_text(_card(source, scoring, report), encoding="utf-8")


def _card(source: Source, scoring: Scoring | None, report: Fidelity) -> str:
    run, base = run_of(source), (None if source.adapter else origin_of(source)) or source
    is_on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base.base) and not Path(base.base).exists()
    task = "text-classification" if scoring else "text-generation"
    header = {"library_name": "transformers", "pipeline_tag": task, "tags": ["strop"]}
    header |= {"base_model": base.base} if is_on_hub else {}
    facts = {name: run[name] for name in _SHOWN if name in run} | {"dtype": report.storage}
    rows = "".join(f"| `{name}` | {value} |\n" for name, value in facts.items())
    argument = '"A text"' if scoring else '[{"role": "user", "content": "Hello"}]'
    return f"""\
---
{yaml.safe_dump(header, sort_keys=False)}---
{_SIGNATURE}

# {f"A model based on {base.base}" if is_on_hub else "A tuned model"}

A standalone Transformers model, exported with Strop. The base model's licence applies to it.

| Setting | Value |
|---|---|
{rows}
```python
from transformers import pipeline

model = pipeline("{task}", model="this folder or repository")
print(model({argument}))
```

{report.summary()} Figures are root mean squares on a fixed text, not a measure of quality.
"""
