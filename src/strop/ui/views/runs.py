"""The list of runs, one run's progress, and how several differ."""

import time
from contextlib import suppress

import numpy as np

from strop.errors import StropError
from strop.options import TrainOptions
from strop.runs.folder import METRICS
from strop.runs.series import read_series
from strop.ui.folders import Folders
from strop.ui.markup import Html, button, duration, figures, notice, number, table, tag
from strop.ui.views.charts import COLOURS, READ
from strop.ui.watching import WatchedRun
from strop.ui.words import t

STATES = {
    "starting": t("starting"),
    "running": t("running"),
    "stopping": t("stopping"),
    "stopped": t("stopped"),
    "failed": t("failed"),
    "finished": t("finished"),
}
RECENT_STEPS = 20


def badge(state: str) -> Html:
    state = state if state in STATES else "failed"
    return tag(f"span.badge.{state}", STATES[state], data_state=state)


def clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def log_box(text: str) -> Html:
    return tag("div.log", tag("pre", text.rstrip()))


def run_list(runs: list[WatchedRun], chosen: list[str]) -> Html:
    if not runs:
        return notice(t("No runs yet. Start one under Train, or with `strop train`."))

    def entry(run: WatchedRun) -> Html:
        place = chosen.index(run.name) if run.name in chosen else None
        style = f"compare.run-{place % COLOURS}" if place is not None else "compare"
        facts = run.config.get("stage", "sft"), _steps(run), clock(run.started)
        label = [
            tag("strong", run.name),
            badge(run.state),
            tag("small", " · ".join(map(str, facts))),
        ]
        toggle = button("+" if place is None else "✓", "compare", run.name, style)
        return tag(
            "li.chosen" if place is not None else "li",
            toggle,
            button(label, "show", run.name, "entry"),
        )

    return tag("ul.runs", map(entry, runs))


def _figures(run: WatchedRun) -> list[tuple[Html, str]]:
    shown, total = [(t("Step"), _steps(run))], run.status.get("max_steps")
    with suppress(StropError):  # the charts say what is wrong
        series = read_series(run.path / METRICS, READ)
        seconds, tokens = (series[name][-RECENT_STEPS:] for name in ("seconds", "tokens"))
        if np.nansum(seconds):
            if run.state == "running" and total:
                left = np.nanmean(seconds) * (total - run.progress.step)
                shown.append((t("Time left"), duration(left)))
            speed = round(np.nansum(tokens) / np.nansum(seconds))
            shown.append((t("Time in steps"), duration(np.nansum(series["seconds"]))))
            shown.append((t("Tokens per second"), number(speed)))
    return shown


def run_card(run: WatchedRun, folders: Folders) -> Html:
    actions = [
        run.state in ("starting", "running") and button(t("Stop and save"), "stop", run.name),
        run.state in ("stopped", "failed") and button(t("Resume"), "resume", run.name),
        run.state == "stopping" and button(t("End without saving"), "kill", run.name),
        run.is_unclaimed and not run.is_active and button(t("Dismiss"), "forget", run.name),
    ]
    about = run.config.get("stage", "sft"), folders.short_name(str(run.config.get("model", "")))
    return tag(
        "div.card",
        tag(
            "header",
            tag("h3", run.name),
            badge(run.state),
            tag("small", " · ".join(map(str, about))),
            actions,
        ),
        tag("progress", value=run.progress.step, max=run.status.get("max_steps") or 1),
        figures(_figures(run)),
        run.state == "failed" and notice(run.cause, kind="problem"),
    )


def differences(runs: list[WatchedRun], folders: Folders) -> Html:
    """The options in which they differ, or in which a single run differs from the defaults."""

    def text(value: object) -> str:
        if isinstance(value, list):
            return ", ".join(map(text, value))
        return "-" if value is None else folders.short_name(str(value))

    defaults = {name: text(info.default) for name, info in TrainOptions.model_fields.items()}
    names = dict.fromkeys(name for run in runs for name in run.config if name != "output_dir")
    rows = [
        [name, *(text(run.config.get(name, defaults.get(name))) for run in runs)] for name in names
    ]
    if len(runs) == 1:
        own = ((name, value) for name, value in rows if value != defaults.get(name))
        cells = (tag("div", tag("small", name), tag("span", value)) for name, value in own)
        return tag("div.options", cells)
    if not (rows := [row for row in rows if len({*row[1:]}) > 1]):
        return notice(t("These runs have the same options."))
    heads = (tag(f"span.run-{i % COLOURS}", run.name) for i, run in enumerate(runs))
    return table([t("Option"), *heads], rows)


def _steps(run: WatchedRun) -> str:
    total = run.status.get("max_steps")
    return (
        f"{run.progress.step:,} / {total:,}" if isinstance(total, int) else f"{run.progress.step:,}"
    )
