"""What the tabs share that start a job from a form, and list such jobs beside it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from strop.ui.fields import SECRET
from strop.ui.filling import Filled
from strop.ui.form import Form
from strop.ui.jobs import Job
from strop.ui.widgets import QUIETLY, Place, board


def launcher(
    place: Place,
    form: Form,
    first: Sequence[str],
    label: str,
    results: str | None = None,
    switches: Sequence[str] = (),
) -> None:
    """With `results`, each job is offered a new folder in that one."""
    command = form.blank.command
    form.add_fields(first, "main-fields")
    start = gr.Button(label, variant="primary", elem_id=f"{command}-start")
    problems = board(f"{command}-problems")
    form.add_folds()
    form.add_command()
    form.connect()

    def new_name() -> str:
        return time.strftime(f"{results}/%Y%m%d-%H%M%S")

    def begin(filled: Filled) -> dict[Any, Any]:
        values = filled.values
        if results and "output_dir" not in values:
            values["output_dir"] = str(place.folders.among_runs(new_name()))
        title = f"{command} {place.folders.short_name(values['model'])}"
        arguments = [*filled.arguments, *switches]
        place.jobs.start(command, arguments, values.get(SECRET), title=title, options=filled.config)
        return {form.widgets["output_dir"]: new_name()} if results else {}

    form.on_submit(start.click, begin, problems)
    if results:
        box = form.widgets["output_dir"]
        gr.on(place.openings, lambda name: gr.skip() if name else new_name(), box, box, **QUIETLY)


def act_on_job(job: Job, action: str) -> None:
    if action in (actions := {"stop": job.stop, "kill": job.kill, "forget": job.forget}):
        actions[action]()


def job_board(place: Place, name: str, look: Callable[..., Any], *inputs: Any) -> gr.HTML:
    """For `views.jobs.job_list`."""

    def act(click: gr.EventData) -> None:
        if job := place.jobs.named(click.subject):
            act_on_job(job, click.action)

    jobs = board(name)
    jobs.click(act, **QUIETLY)
    place.watch(look, inputs, jobs)
    return jobs
