from typing import Any

import gradio as gr

from strop.options.rollout import RolloutServerOptions
from strop.options.serving import ServeOptions
from strop.ui.form import Form
from strop.ui.jobs import Job
from strop.ui.markup import tag
from strop.ui.tabs.launching import job_board, launcher
from strop.ui.views.jobs import SERVERS, job_list
from strop.ui.widgets import Place
from strop.ui.words import t

FIRST = "model", "port", "infer_backend"
# The rollout server has these under shorter names.
_TWICE = [f"vllm_{name}" for name in RolloutServerOptions.model_fields]


def build(place: Place) -> None:
    hint = t("No server is running. One that is started here goes on when the page is closed.")
    with gr.Row(elem_classes="split"):
        with gr.Column(scale=2, min_width=440), gr.Tabs():
            with gr.Tab("OpenAI-compatible server"):
                first = *FIRST, "served_model_name"
                launcher(place, Form(place, "serve", ServeOptions, first), first, "Start")
            with gr.Tab("Rollout server"):
                first = *FIRST, "data_parallel_size"
                form = Form(place, "rollout", RolloutServerOptions, first, _TWICE)
                launcher(place, form, first, "Start")
        with gr.Column(scale=3, min_width=480):
            job_board(
                place, "servers", lambda: job_list(place.jobs.of_kind(*SERVERS), _address, hint)
            )


def _address(job: Job) -> Any:
    return job.is_alive and job.url and tag("p", t("Listening at `{url}`", url=job.url))
