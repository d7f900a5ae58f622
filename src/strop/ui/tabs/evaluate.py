from functools import partial
from typing import Any

import gradio as gr

from strop.options.inference import EvalOptions
from strop.ui.folders import EVALUATIONS
from strop.ui.form import Form
from strop.ui.jobs import Job
from strop.ui.markup import Html, button
from strop.ui.tabs.launching import job_board, launcher
from strop.ui.views.evaluation import changed_rows, report_view
from strop.ui.views.jobs import job_list
from strop.ui.widgets import QUIETLY, Place
from strop.ui.words import t

FIRST = "model", "dataset", "metric", "val_dataset_sample", "max_new_tokens", "output_dir"


def build(place: Place) -> None:
    opened = gr.State("")  # a job's name, and a page of its changed rows
    with gr.Row(elem_classes="split"):
        with gr.Column(scale=2, min_width=440):
            form = Form(place, "eval", EvalOptions, FIRST, folder_prefix=f"{EVALUATIONS}/")
            launcher(place, form, FIRST, "Evaluate", ["--json"])
        with gr.Column(scale=3, min_width=480):
            jobs = job_board(place, "evaluations", partial(_evaluations, place), opened)

    def turn(click: gr.EventData) -> Any:
        return click.subject if click.action == "page" else gr.skip()

    jobs.click(turn, None, opened, **QUIETLY)


def _evaluations(place: Place, opened: str) -> Html:
    jobs = place.jobs.of_kind("eval")
    name, _, page = opened.partition(" ")

    def result(job: Job) -> Any:
        if job.state != "finished" or not (report := job.output):
            return None
        own = job.folder.name
        if own == name or (not name and job == jobs[0]):
            changes = changed_rows(report, own, int(page or 0), place.folders)
        else:
            changes = button(t("Rows that changed"), "page", f"{own} 0")
        return [report_view(report, place.folders), report["base_model"] and changes]

    hint = t(
        "Choose a run to compare it with the model that it started from. Without a dataset, its "
        "held-out rows are used."
    )
    return job_list(jobs, result, hint)
