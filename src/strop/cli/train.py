from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from datetime import timedelta
from itertools import groupby, islice
from operator import itemgetter
from typing import TYPE_CHECKING

from strop.cli.parser import Call
from strop.console import excerpt, printable, stdout_to_stderr
from strop.errors import StropError
from strop.runs.folder import json_line
from strop.runs.resuming import parse_training

if TYPE_CHECKING:
    from strop.training import Estimate

SHOWN_GROUPS, SHOWN_ENDS = 8, (60, 45)


def run(call: Call) -> None:
    as_json = "json" in call.switches
    with stdout_to_stderr() if as_json else nullcontext():
        options = parse_training(call.options, call.config)
        if as_json and not options.dry_run:
            raise StropError("--json prints the report of a dry run. Add --dry_run.")
        from strop.training import Estimate, run_training

        result = run_training(options)
    if isinstance(result, Estimate):
        text = json_line(asdict(result)) if as_json else printable("\n".join(_report(result)))
        print(text.rstrip())


def _report(found: Estimate) -> Iterator[str]:
    for row, records in islice(groupby(found.groups, itemgetter("row")), SHOWN_GROUPS):
        group = list(records)
        yield f"Row {row}: {excerpt(group[0]['prompt'], *SHOWN_ENDS)}"
        for record in group:
            reward = "none" if record["reward"] is None else f"{record['reward']:.4g}"
            yield f"  {reward:>7}  {excerpt(record['completion'], *SHOWN_ENDS)}"
        yield ""
    yield f"Rows    {found.rows:,}"
    yield f"Tokens  {'about ' * bool(found.groups)}{found.tokens:,}"
    yield f"Steps   {found.steps:,}"
    yield (
        f"Memory  about {found.peak_bytes / 1e9:.1f} GB at its peak, of "
        f"{found.available_bytes / 1e9:.1f} GB free on {found.device}"
    )
    yield f"Time    about {timedelta(seconds=round(found.seconds))}, in {found.dtype}"
    yield from (f"\n{note}" for note in found.notes)
