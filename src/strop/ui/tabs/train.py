from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from strop.errors import StropError
from strop.options import DataOptions, TrainOptions
from strop.options.base import Options
from strop.options.config_file import read_config
from strop.options.engines import LmdeployOptions, SglangOptions
from strop.options.rewards import RewardOptions
from strop.options.sampling import RL
from strop.options.scaling import SamplerOptions
from strop.options.schema import EngineOptions, ModelOptions
from strop.options.stages import PolicyOptions, PreferenceOptions, RolloutOptions
from strop.options.tuning import TuningOptions
from strop.runs.folder import check_free
from strop.ui.filling import FilledForm, Values
from strop.ui.form import Form
from strop.ui.markup import Html, button, escaped, notice, tag
from strop.ui.tabs.runs import act_on_run
from strop.ui.views.charts import charts
from strop.ui.views.previews import data_view, estimate_view
from strop.ui.views.runs import log_box, run_card
from strop.ui.widgets import QUIETLY, Place, board, reporting
from strop.ui.words import t

FIRST = "model", "dataset", "stage", "tuner_type", "reward_funcs", "output_dir"
USUAL = "learning_rate", "num_train_epochs", "max_steps", "batch_size", "max_length", "val_size"
PREVIEWS = {"data": data_view, "estimate": estimate_view}
SMOOTHING = 0.6
_SAVE = """
(text) => {
    const link = document.createElement('a');
    link.href = URL.createObjectURL(new Blob([text], {type: 'text/yaml'}));
    link.download = 'config.yaml';
    link.click();
}
"""


def _of(*groups: type[Options]) -> list[str]:
    return [name for group in groups for name in group.model_fields]


_ENGINE = [name for name in _of(EngineOptions) if name not in _of(ModelOptions)]
_RLHF = ["reward_model", *_of(PreferenceOptions, PolicyOptions, RewardOptions)]
_ROLLOUT = ["num_generations", *_of(RolloutOptions, SamplerOptions), *_ENGINE]
FOLDS = {
    "LoRA and other tuning methods": _of(TuningOptions),
    "RLHF": _RLHF,
    "Rollout": [name for name in _ROLLOUT if name not in _RLHF],
}
WITHOUT = "resume", "dry_run", *_of(SglangOptions, LmdeployOptions)  # those are for inference


def _idle(given: Values) -> set[str]:
    stage = given.get("stage", "sft")
    idle = set() if stage == "sft" else {"task_type"}
    if stage not in RL.values and "eval_metrics" not in given:
        idle |= {*_of(RewardOptions), "max_completion_length"}
    if stage in RL.values and given.get("vllm_mode") == "server":  # it has an engine of its own
        idle |= {*_ENGINE}
    return idle


def build(place: Place) -> None:
    form = Form(place, "train", TrainOptions, FIRST + USUAL, WITHOUT, _idle, folder_prefix="run-")
    with gr.Row(elem_classes="split"):
        with gr.Column(scale=6, min_width=480):
            form.add_fields(FIRST, "main-fields")
            with gr.Row(elem_classes="buttons"):
                upload = gr.UploadButton("Upload a dataset", size="md", elem_id="upload")
                load = gr.UploadButton("Load YAML", size="md", elem_id="load")
                save = gr.Button("Save YAML", size="md")
            notes = board("train-notes")
            form.add_fields(USUAL)
            form.add_folds(FOLDS)
        with gr.Column(scale=5, min_width=400, elem_classes="in-view"):
            with gr.Row(elem_classes="buttons"):
                preview, estimate = gr.Button("Preview the data"), gr.Button("Estimate")
                start = gr.Button("Start", variant="primary", elem_id="train-start")
            problems = board("train-problems")
            form.add_command()
            progress = board("train-progress")
    form.connect()
    widgets = form.widgets

    rewarding = [widgets["stage"], widgets["reward_funcs"]]
    widgets["stage"].input(_with_a_reward, rewarding, rewarding[1], **QUIETLY)
    upload.upload(
        partial(_keep, place), [upload, widgets["dataset"]], [widgets["dataset"], notes], **QUIETLY
    )
    load.upload(partial(_load, form, notes), load, [*widgets.values(), notes], **QUIETLY)
    text = gr.Textbox(visible="hidden", show_label=False)
    save.click(lambda held: form.filled(held).yaml, form.inputs, text, **QUIETLY).then(
        None, text, js=_SAVE
    )

    def begin(filled: FilledForm) -> dict[Any, Any]:
        next_folder = form.use_folder(filled)
        if "overwrite_output_dir" not in filled.values:
            check_free(Path(filled.values["output_dir"]))
        _end_previews(place)
        place.runs.start(filled.arguments, filled.config)
        return next_folder

    clicks: dict[Any, Any] = {
        start: begin,
        preview: partial(_preview, place, "data"),
        estimate: partial(_preview, place, "estimate"),
    }
    ends = [form.on_submit(one.click, act, problems).then for one, act in clicks.items()]
    ends.append(act_on_run(place, progress, problems).then)
    place.watch(partial(_latest, place), [], progress)
    for end in ends:
        end(reporting(partial(_latest, place)), None, progress, **QUIETLY)


def _with_a_reward(stage: str, rewards: list[str]) -> Any:
    return ["accuracy"] if stage == "grpo" and not rewards else gr.skip()


def _keep(place: Place, upload: str, chosen: list[str] | None) -> tuple[Any, Html]:
    try:
        name = place.folders.keep_upload(Path(upload))
    except StropError as error:
        return gr.skip(), notice(error, kind="problem")
    return list(dict.fromkeys([*(chosen or ()), name])), Html()


def _load(form: Form, notes: Any, upload: str) -> dict[Any, Any]:
    try:
        held, said = form.blank.holding(read_config(Path(upload)))
    except StropError as error:
        return {notes: notice(str(error).replace(upload, Path(upload).name), kind="problem")}
    held["output_dir"] = held["output_dir"] or form.new_folder()
    return {form.widgets[name]: value for name, value in held.items()} | {
        notes: escaped(map(notice, said))
    }


def _end_previews(place: Place) -> None:
    """What follows sizes itself by the memory that is free."""
    place.jobs.discard(*PREVIEWS)


def _preview(place: Place, kind: str, filled: FilledForm) -> dict[Any, Any]:
    _end_previews(place)
    own = {name: value for name, value in filled.values.items() if name in DataOptions.model_fields}
    summary = [*replace(filled, command="data", values=own).arguments, "--summary"]
    place.jobs.start(
        kind, summary if kind == "data" else [*filled.arguments, "--dry_run", "--json"]
    )
    return {}


def _latest(place: Place) -> Html:
    """What the last of the three buttons has led to."""
    jobs = place.jobs.of_kind("train", *PREVIEWS)
    is_gone = (
        jobs
        and jobs[0].kind == "train"
        and not (place.folders.runs / jobs[0].facts["name"]).exists()
    )
    if not jobs or (is_gone and jobs[0].state == "finished"):
        return notice(t("Choose a model and a dataset. That is enough to start."))
    if (job := jobs[0]).kind == "train":
        run = place.runs.named(job.facts["name"])
        curves = charts([run.path], SMOOTHING, most=1)
        return escaped([run_card(run, place.folders), curves, bool(run.log) and log_box(run.log)])
    if job.is_alive:
        waiting = (
            t("Reading the data...")
            if job.kind == "data"
            else t("Trying the model on this machine...")
        )
        head = tag(
            "header", tag("span.spinner"), waiting, button(t("Stop"), "kill", job.folder.name)
        )
        return escaped([head, bool(job.log) and log_box(job.log)])
    failure = job.state == "failed" and notice(job.cause, kind="problem")
    return escaped([failure, job.output and PREVIEWS[job.kind](job.output, place.folders)])
