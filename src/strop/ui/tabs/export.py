from pathlib import Path
from typing import Any

import gradio as gr
from rich.filesize import decimal

from strop.options.export import ExportOptions
from strop.ui.folders import EXPORTS
from strop.ui.form import Form
from strop.ui.jobs import Job
from strop.ui.markup import table, tag
from strop.ui.tabs.launching import job_board, launcher
from strop.ui.views.jobs import job_list
from strop.ui.widgets import Place
from strop.ui.words import t

FIRST = "model", "output_dir", "format", "gguf_type"


def build(place: Place) -> None:
    hint = t("An export is a standalone model, for Transformers, or for llama.cpp and Ollama.")
    with gr.Row(elem_classes="split"):
        with gr.Column(scale=2, min_width=440):
            form = Form(
                place, "export", ExportOptions, FIRST, idle=_idle, folder_prefix=f"{EXPORTS}/"
            )
            launcher(place, form, FIRST, "Export")
        with gr.Column(scale=3, min_width=480):
            job_board(
                place, "exports", lambda: job_list(place.jobs.of_kind("export"), _files, hint)
            )


def _idle(given: dict[str, Any]) -> set[str]:
    return {"max_shard_size" if given.get("format") == "gguf" else "gguf_type"}


def _files(job: Job) -> Any:
    if job.state != "finished":
        return None
    folder = Path(job.facts["options"]["output_dir"])
    files = [[p.name, decimal(p.stat().st_size)] for p in sorted(folder.glob("*")) if p.is_file()]
    return [tag("p", tag("code", folder)), table([t("File"), t("Size")], files)]
