"""What the tabs share that start a job from a form, and list such jobs beside it."""

from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from strop.ui.fields import SECRET
from strop.ui.filling import FilledForm
from strop.ui.form import Form
from strop.ui.jobs import Job
from strop.ui.widgets import QUIETLY, Place, board


def launcher(
    place: Place,
    form: Form,
    first: Sequence[str],
    label: str,
    switches: Sequence[str] = (),
) -> None:
    command = form.blank.command
    form.add_fields(first, "main-fields")
    start = gr.Button(label, variant="primary", elem_id=f"{command}-start")
    problems = board(f"{command}-problems")
    form.add_folds()
    form.add_command()
    form.connect()

    def begin(filled: FilledForm) -> dict[Any, Any]:
        next_folder, values = form.use_folder(filled), filled.values
        title = f"{command} {place.folders.short_name(values['model'])}"
        arguments = [*filled.arguments, *switches]
        place.jobs.start(command, arguments, values.get(SECRET), title=title, options=filled.config)
        return next_folder

    form.on_submit(start.click, begin, problems)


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
