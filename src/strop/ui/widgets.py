"""What the tabs share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import gradio as gr

from strop.errors import StropError
from strop.ui.folders import Folders
from strop.ui.jobs import Jobs
from strop.ui.markup import Html, notice
from strop.ui.watching import Runs

QUIETLY: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private", "queue": False}
LATEST_ONLY = QUIETLY | {"trigger_mode": "always_last"}
SECONDS_BETWEEN_LOOKS = 2
_REPORT_CLICKS = """
element.addEventListener('click', (event) => {
    const button = event.target.closest('[data-action]');
    if (button) trigger('click', {...button.dataset});
});
"""


@dataclass
class Place:
    """A tab, with what it may use."""

    folders: Folders
    jobs: Jobs
    runs: Runs
    openings: list[Any]  # the events with which it comes into view
    timer: gr.Timer = field(default_factory=lambda: gr.Timer(SECONDS_BETWEEN_LOOKS, active=False))

    def watch(self, look: Callable[..., Any], inputs: Sequence[Any], board: gr.HTML) -> None:
        """Keeps a board current while the tab is in view."""
        events = [*self.openings, self.timer.tick, *(one.change for one in inputs)]
        gr.on(events, reporting(look), list(inputs), board, **LATEST_ONLY)


def board(name: str | None = None) -> gr.HTML:
    """For views. A click on a `markup.button` in it is an event with `action` and `subject`."""
    return gr.HTML(
        js_on_load=_REPORT_CLICKS, elem_id=name, elem_classes="board", apply_default_css=False
    )


def offering(names: list[str], chosen: str | None, default: str | None) -> Any:
    """For a list. A choice is not sent back, as the user may have made another meanwhile."""
    return gr.update(choices=names) if chosen else gr.update(choices=names, value=default)


def reporting(function: Callable[..., Html]) -> Callable[..., Html]:
    """For a function that fills a board: a mistake is shown there."""

    @wraps(function)
    def report(*arguments: Any) -> Html:
        try:
            return function(*arguments)
        except StropError as error:
            return notice(error, kind="problem")

    return report
