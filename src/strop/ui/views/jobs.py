"""Jobs other than training."""

from collections.abc import Callable
from typing import Any

from strop.ui.jobs import Job
from strop.ui.markup import Html, button, escaped, notice, tag
from strop.ui.views.runs import badge, clock, log_box
from strop.ui.words import t

SERVERS = "serve", "rollout", "chat"
ACTIONS = {
    **dict.fromkeys(("starting", "running"), (t("Stop"), "stop")),
    "stopping": (t("End without saving"), "kill"),
}


def job_card(job: Job, result: Callable[[Job], Any]) -> Html:
    state = job.state
    if job.kind in SERVERS:
        state = {"running": "running" if job.url else "starting", "finished": "stopped"}.get(
            state, state
        )
    label, verb = ACTIONS.get(state, (t("Dismiss"), "forget"))
    action = button(label, verb, job.folder.name)
    return tag(
        "div.card",
        tag(
            "header",
            tag("h3", job.facts["title"]),
            badge(state),
            tag("small", clock(job.started)),
            action,
        ),
        state == "failed" and notice(job.cause, kind="problem"),
        result(job) or (state != "stopped" and bool(job.log) and log_box(job.log)),
    )


def job_list(jobs: list[Job], result: Callable[[Job], Any], when_empty: Html) -> Html:
    return escaped(job_card(job, result) for job in jobs) or notice(when_empty)
