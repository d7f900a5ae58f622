from __future__ import annotations

import json
import os
from contextlib import nullcontext
from itertools import islice
from typing import TYPE_CHECKING, Any

from strop.cli.parser import Call
from strop.console import printable, stdout_to_stderr
from strop.garbage import collector_paused
from strop.options import parse_options
from strop.options.inference import EvalOptions
from strop.options.scaling import launched_size

if TYPE_CHECKING:
    from strop.inference.intervals import Interval
    from strop.inference.measures import Measure
    from strop.inference.report import Report

SHOWN_ROWS, SHOWN_CHARACTERS = 3, 150
_SHOWN_TEXTS = {"prompt": "prompt", "reference": "answer", "base_response": "base"}


def run(call: Call) -> None:
    options = parse_options(EvalOptions, call.options, call.config)
    with collector_paused():
        from strop.inference.evaluation import run_evaluation

    with stdout_to_stderr() if "json" in call.switches else nullcontext():
        report = run_evaluation(options)
    if not is_first_process():
        return
    if "json" in call.switches:
        print(json.dumps(report.as_json()))
        return
    print(printable(f"Model: {report.model}"))
    if report.base_model:
        print(printable(f"Base:  {report.base_model}"))
    print()
    print_measures(report.metrics)
    for note in report.notes:
        print(printable(note))
    _print_changed(report)


def is_first_process() -> bool:
    """torchrun's others have the same results, and would only repeat them."""
    return not launched_size() or os.environ["RANK"] == "0"


def print_measures(measures: dict[str, Measure]) -> None:
    compares = any(measure.base for measure in measures.values())
    table = [
        ["", "model", *["base", "difference", "better", "worse"] * compares, "rows", "left out"]
    ]
    for name, m in measures.items():
        change = [_shown(m.base), _shown(m.difference, "+"), m.better or 0, m.worse or 0]
        cells = [printable(name), _shown(m.model), *change * compares, m.rows, m.left_out]
        table.append([cell if isinstance(cell, str) else f"{cell:,}" for cell in cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *rest in table:
        print(name.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")
    print("\nIn brackets: 95% confidence intervals, over rows.")


def _shown(estimate: Interval | None, sign: str = "") -> str:
    if estimate is None:
        return "-"
    form = f"{sign}.3f" if abs(estimate.value) < 1e6 else f"{sign}.3g"
    value, low, high = (number if number is None else format(number, form) for number in estimate)
    return f"{value} [{low}, {high}]" if low else f"{value}"


def _print_changed(report: Report) -> None:
    changed = (line for line in report.changed if "response" in line)
    for line in islice(changed, SHOWN_ROWS):
        moves = (
            f"{name} {before:.3g} -> {after:.3g}"
            for name, after in line["scores"].items()
            if None not in (after, before := line["base_scores"][name]) and after != before
        )
        print(printable(f"\n{line['place']}: {', '.join(moves)}"))
        for key, label in (_SHOWN_TEXTS | {"response": "model"}).items():
            if key in line:
                print(f"  {label + ':':8}{_excerpt(line[key])}")
    if count := sum(1 for _ in report.changed):
        print(printable(f"\n{count:,} rows changed. All are in {report.path / 'changed.jsonl'}"))


def _excerpt(value: Any) -> str:
    match value:
        case [*_, {"content": text}] | text:
            text = " ".join(str(text).split())
    return printable(text[:SHOWN_CHARACTERS]) + "..." * (len(text) > SHOWN_CHARACTERS)
