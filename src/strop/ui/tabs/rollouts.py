import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import gradio as gr

from strop.errors import StropError
from strop.runs.completions import CompletionLog
from strop.runs.folder import COMPLETIONS, VALIDATION_COMPLETIONS
from strop.ui.markup import Html, button, escaped, notice, tag
from strop.ui.views.rollouts import group_view
from strop.ui.widgets import LATEST_ONLY, QUIETLY, Place, board, offering, reporting
from strop.ui.words import t

GROUPS_PER_PAGE = 8


def build(place: Place) -> None:
    with gr.Row(elem_classes="controls"):
        run = gr.Dropdown(label="Run", allow_custom_value=True, scale=3, elem_id="rollouts-run")
        step = gr.Textbox(
            label="Step", placeholder="the latest", scale=1, min_width=110, elem_id="rollouts-step"
        )
        row = gr.Textbox(
            label="Follow a row",
            placeholder="its number",
            scale=1,
            min_width=130,
            elem_id="rollouts-row",
        )
        text = gr.Textbox(
            label="Search",
            placeholder="in all prompts and completions",
            scale=3,
            elem_id="rollouts-search",
        )
        held_out = gr.Checkbox(label="Held-out rows", scale=1, min_width=150)
    groups, page = board("rollouts"), gr.State(0)
    choices = [run, held_out, step, row, text]

    def offer(name: str | None) -> Any:
        logs = COMPLETIONS, VALIDATION_COMPLETIONS
        names = [
            one.name for one in place.runs.all() if any((one.path / log).exists() for log in logs)
        ]
        return offering(names, name, next(iter(names), None))

    def act(click: gr.EventData) -> dict[Any, Any]:
        if click.action == "page":
            return {page: int(click.subject)}
        if click.action == "follow":
            return {row: click.subject, text: ""}
        return {step: click.subject, row: "", text: ""}

    gr.on(place.openings, offer, run, run, **QUIETLY)
    groups.click(act, None, [page, step, row, text], **QUIETLY)
    changes = [one.change for one in choices]
    gr.on(changes, lambda: 0, None, page, **QUIETLY)
    # No timer: what is being read should hold still, and a search may take a second.
    events = [*place.openings, *changes, page.change]
    gr.on(events, reporting(partial(_groups, place)), [*choices, page], groups, **LATEST_ONLY)


@contextmanager
def _opened(path: Path) -> Iterator[CompletionLog]:
    try:
        with path.open("rb") as file:
            yield CompletionLog(file)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise StropError(f"Can't read {path}: {error}") from None


def _groups(
    place: Place, name: str | None, is_held_out: bool, step: str, row: str, text: str, page: int
) -> Html:
    if not name:
        return notice(t("Runs of GRPO and PPO keep their completions. None has any yet."))
    step, row, text = (one or "" for one in (step, row, text))
    if not all(one.strip().isdecimal() for one in (step, row) if one.strip()):
        return notice(t("A step or a row is a whole number."), kind="problem")
    path = place.runs.named(name).path / (VALIDATION_COMPLETIONS if is_held_out else COMPLETIONS)
    if not path.exists():
        return notice(
            t("This run has no such completions. Held-out ones need `val_size` or `val_dataset`.")
        )
    with _opened(path) as log:
        if text:
            found, head = log.with_text(text), [tag("h3", t("Groups that contain the text"))]
        elif row.strip():
            found, head = (
                log.of_row(int(row)),
                [tag("h3", t("Row {row} through training", row=int(row)))],
            )
        else:
            wanted = int(step) if step.strip() else math.inf
            # A step may train on what an earlier one has sampled.
            shown = next(
                (s for s in (log.step_before(wanted + 1), log.step_from(0)) if s is not None), 0
            )
            found, head = log.of_step(shown), _stepping(log, shown)
        start = page * GROUPS_PER_PAGE
        groups = list(islice(found, start, start + GROUPS_PER_PAGE + 1))
    turning = [
        bool(text or row.strip()) and button(t("Back to the steps"), "step", step),
        page > 0 and button(t("Previous"), "page", page - 1),
        len(groups) > GROUPS_PER_PAGE and button(t("Next"), "page", page + 1),
    ]
    views = escaped(
        group_view(g, text, may_follow=not row.strip()) for g in groups[:GROUPS_PER_PAGE]
    )
    return escaped([tag("header", head, turning), views or notice(t("Nothing was found."))])


def _stepping(log: CompletionLog, step: int) -> list[Html]:
    last = log.step_before(math.inf) or 0
    targets = (
        (t("First step"), log.step_from(0)),
        (t("Earlier step"), log.step_before(step)),
        (t("Later step"), log.step_from(step + 1)),
        (t("Last step"), last),
    )
    buttons = [button(label, "step", to) for label, to in targets if to not in (None, step)]
    return [tag("h3", t("Step {step} of {last}", step=step, last=last)), *buttons]
