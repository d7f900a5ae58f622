"""The report of `strop eval`, and the rows that changed."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from strop.inference.results import CHANGED, read_lines
from strop.runs.folder import Record
from strop.ui.folders import Folders
from strop.ui.markup import Html, button, escaped, notice, number, table, tag
from strop.ui.views.rollouts import conversation
from strop.ui.words import t

ROWS_PER_PAGE = 10


def report_view(report: Record, folders: Folders) -> Html:
    compares = bool(report["base_model"])
    head = [t("Base model"), t("Difference"), t("Better"), t("Worse")] * compares
    rows = (
        [
            name,
            _estimate(m),
            *[
                _estimate(m.get("base")),
                _estimate(m.get("difference"), "+"),
                m.get("better", 0),
                m.get("worse", 0),
            ]
            * compares,
            m["rows"],
        ]
        for name, m in report["metrics"].items()
    )
    return escaped(
        [
            table([t("Metric"), t("Tuned model"), *head, t("Rows")], rows),
            tag(
                "small",
                t(
                    "In brackets: 95% confidence intervals. All files are in `{folder}`.",
                    folder=folders.short_name(report["path"]),
                ),
            ),
            (notice(note) for note in report["notes"]),
        ]
    )


def changed_rows(report: Record, job: str, page: int, folders: Folders) -> Html:
    lines, start = [], page * ROWS_PER_PAGE
    with suppress(OSError):
        lines = list(
            islice(read_lines(Path(report["path"], CHANGED)), start, start + ROWS_PER_PAGE + 1)
        )
    if not lines:
        return notice(t("No row scores differently from the base model's."))
    turning = [
        page > 0 and button(t("Previous"), "page", f"{job} {page - 1}"),
        len(lines) > ROWS_PER_PAGE and button(t("Next"), "page", f"{job} {page + 1}"),
    ]
    rows = (_changed_row(line, folders) for line in lines[:ROWS_PER_PAGE])
    return escaped([tag("header", tag("h4", t("Rows that changed")), turning), rows])


def _changed_row(line: Record, folders: Folders) -> Html:
    def side(title: Html, prefix: str) -> Html:
        scores = (tag("span", f"{n} {number(v)}") for n, v in line[f"{prefix}scores"].items())
        answer = line.get(f"{prefix}responses") or line.get(f"{prefix}response") or ""
        return tag(
            "article",
            tag("header", tag("strong", title), scores),
            tag("div.body", conversation(answer)),
        )

    reference = "reference" in line and tag(
        "div.turn", tag("small", t("answer")), conversation(line["reference"])
    )
    return tag(
        "section.card.group",
        tag("header", tag("small", folders.short_name(line["place"]))),
        "prompt" in line and tag("div.prompt", conversation(line["prompt"]), reference),
        tag("div.completions", side(t("Base model"), "base_"), side(t("Tuned model"), "")),
    )


def _estimate(estimate: Record | None, sign: str = "") -> Html:
    if not estimate or estimate["value"] is None:
        return escaped("-")
    value, low, high = (estimate[name] for name in ("value", "low", "high"))
    interval = None not in (low, high) and tag("small", f" [{number(low)}, {number(high)}]")
    return escaped([tag("strong", sign * (value > 0), number(value)), interval])
