from functools import partial
from typing import Any

import gradio as gr

from strop.errors import StropError
from strop.ui.markup import Html, escaped, notice, tag
from strop.ui.tabs.launching import act_on_job
from strop.ui.views.charts import charts
from strop.ui.views.runs import differences, log_box, run_card, run_list
from strop.ui.widgets import QUIETLY, Place, board
from strop.ui.words import t


def build(place: Place) -> None:
    chosen = gr.State([])
    with gr.Row(elem_classes="split"):
        with gr.Column(scale=1, min_width=290):
            listing = board("run-list")
            smoothing = gr.Slider(0, 0.99, 0.6, step=0.01, label="Smoothing", buttons=[])
        with gr.Column(scale=4, min_width=560):
            problems, details = board("run-problems"), board("run-details")

    def choose(names: list[str], click: gr.EventData) -> list[str]:
        if click.action == "show":
            return [click.subject]
        names = names or [run.name for run in place.runs.all()[:1]]
        return (
            [name for name in names if name != click.subject] or names
            if click.subject in names
            else [*names, click.subject]
        )

    listing.click(choose, chosen, chosen, **QUIETLY)
    place.watch(partial(_listing, place), [chosen], listing)
    place.watch(partial(_details, place), [chosen, smoothing], details)
    act_on_run(place, details, problems)


def act_on_run(place: Place, card: gr.HTML, problems: gr.HTML) -> Any:
    """Connects the buttons of a `run_card`."""

    def act(click: gr.EventData) -> Html:
        try:
            if job := place.jobs.named(click.subject):  # a preview
                act_on_job(job, click.action)
                return Html()
            run = place.runs.named(click.subject)
            if click.action == "stop":
                run.stop()
            elif click.action == "resume":
                place.runs.resume(run)
            elif run.job:
                act_on_job(run.job, click.action)
        except StropError as error:
            return notice(error, kind="problem")
        return Html()

    return card.click(act, None, problems, **QUIETLY)


def _listing(place: Place, names: list[str]) -> Html:
    runs = place.runs.all()
    return run_list(runs, names or [run.name for run in runs[:1]])


def _details(place: Place, names: list[str], smoothing: float) -> Html:
    if not (runs := [place.runs.named(name) for name in names] or place.runs.all()[:1]):
        return Html()
    curves = charts([run.path for run in runs], smoothing)
    options = differences(runs, place.folders)
    if len(runs) > 1:
        return escaped([curves, tag("h4", t("Options that differ")), options])
    log = bool(text := runs[0].log) and [tag("h4", t("Log")), log_box(text)]
    return escaped(
        [run_card(runs[0], place.folders), curves, log, tag("h4", t("Options")), options]
    )
