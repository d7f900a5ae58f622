"""A command's form, generated from its options."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gradio as gr

from strop.errors import StropError
from strop.options.base import Options, option_groups
from strop.ui import choices
from strop.ui.fields import PICKED, marked, widget
from strop.ui.filling import BlankForm, FilledForm, Values
from strop.ui.folders import DATASETS
from strop.ui.markup import notice, tag
from strop.ui.widgets import LATEST_ONLY, QUIETLY, Place
from strop.ui.words import t

ADVANCED = "Advanced"
Held = Mapping[Any, Any]  # by widget


class Form:
    """Make it, call `add_fields` and `add_folds` where they belong, and then `connect`."""

    def __init__(
        self,
        place: Place,
        command: str,
        schema: type[Options],
        first: Sequence[str],
        without: Sequence[str] = (),
        idle: Callable[[Values], set[str]] = lambda _: set(),
        folder_prefix: str = "",
    ) -> None:
        """With `folder_prefix`, it offers a new `output_dir` of that and the time."""
        self._place, self._schema, self._folder_prefix = place, schema, folder_prefix
        rest = [
            n for _, names in option_groups(schema) for n in names if n not in (*first, *without)
        ]
        self.blank = BlankForm(command, schema, place.folders, [*first, *rest], idle)
        self._rest, self._hidden_at_first = rest, self.blank.filled({}).hidden
        self.widgets: dict[str, Any] = {}
        self._containers: dict[Any, list[str]] = {}
        self._contents: dict[Any, Any] = {}  # of each fold
        # What was last sent for each widget, so that only changes are.
        self._sent = gr.State({})

    @property
    def inputs(self) -> set[Any]:
        return {*self.widgets.values(), self._sent}

    @property
    def outputs(self) -> list[Any]:
        return [
            *self.widgets.values(),
            *self._containers,
            *self._contents.values(),
            self._sent,
            self.command_box,
        ]

    def add_fields(self, names: Sequence[str], style: str = "fields") -> None:
        with gr.Row(elem_classes=style):
            for name in names:
                info = self._schema.model_fields[name]
                self.widgets[name] = widget(name, info, name not in self._hidden_at_first)
                self.widgets[name].elem_id = f"{self.blank.command}-{name}"

    def add_folds(self, folds: Mapping[str, Sequence[str]] | None = None) -> None:
        """`folds` names the options under each title. All others are advanced."""
        taken = {name for names in (folds or {}).values() for name in names}
        everything = {**(folds or {}), ADVANCED: [n for n in self._rest if n not in taken]}
        for title, own in everything.items():
            own = [name for name in dict.fromkeys(own) if name in self._rest]
            fold = self._container(gr.Accordion, own, label=title, open=False)
            # Each widget that is drawn slows the whole page, so these wait until they are wanted.
            with fold, gr.Column(visible=False) as self._contents[fold]:
                for heading, names in self._groups(own):
                    with self._container(gr.Column, names, elem_classes="section"):
                        gr.HTML(tag("h4", t(heading)), apply_default_css=False)
                        self.add_fields(names)
            fold.expand(lambda: gr.update(visible=True), None, self._contents[fold], **QUIETLY)

    def add_command(self) -> None:
        self.command_box = gr.Textbox(
            label="The same in a terminal",
            lines=2,
            max_lines=7,
            autoscroll=False,
            interactive=False,
            buttons=["copy"],
            elem_id=f"{self.blank.command}-command",
            elem_classes="command",
        )

    def connect(self) -> None:
        def review(held: Held) -> dict[Any, Any]:
            return self.marks(held, self.filled(held), is_final=False)

        changes = [one.change for one in self.widgets.values()]
        gr.on([*self._place.openings, *changes], review, self.inputs, self.outputs, **LATEST_ONLY)
        deciders = [self.widgets[name] for name in ("stage", "task_type") if name in self.widgets]
        picked = [self.widgets[name] for name in PICKED if name in self.widgets]
        events = [*self._place.openings, *(one.change for one in deciders)]
        gr.on(events, self._offers, {*deciders, self._sent}, picked, **LATEST_ONLY)
        if self._folder_prefix:
            box = self.widgets["output_dir"]
            gr.on(self._place.openings, self._folder_if_empty, box, box, **QUIETLY)

    def new_folder(self) -> str:
        return self._folder_prefix + time.strftime("%Y%m%d-%H%M%S")

    def use_folder(self, filled: FilledForm) -> dict[Any, Any]:
        """Gives a job its `output_dir`, and returns the update that offers the next one."""
        if not self._folder_prefix:
            return {}
        if "output_dir" not in filled.values:
            filled.values["output_dir"] = str(self._place.folders.among_runs(self.new_folder()))
        return {self.widgets["output_dir"]: self.new_folder()}

    def filled(self, held: Held) -> FilledForm:
        return self.blank.filled({name: held[one] for name, one in self.widgets.items()})

    def on_submit(self, event: Any, act: Callable[[FilledForm], dict[Any, Any]], board: Any) -> Any:
        """`act` gets a form without mistakes, and may update `board`."""

        def submit(held: Held) -> dict[Any, Any]:
            filled = self.filled(held)
            marks = self.marks(held, filled, is_final=True)
            try:
                if filled.problems:
                    lines = (m if n in m else f"{n}: {m}" for n, m in filled.problems.items())
                    raise StropError("\n".join(lines))
                return marks | {board: ""} | act(filled)
            except StropError as error:
                return marks | {board: notice(error, kind="problem")}

        return event(submit, self.inputs, [*self.outputs, board], **QUIETLY)

    def marks(self, held: Held, filled: FilledForm, is_final: bool) -> dict[Any, Any]:
        """Shows what applies, and mistakes. An empty field is none until the form is submitted."""
        sent, updates = dict(held[self._sent]), dict[Any, Any]()
        for name, one in self.widgets.items():
            before = sent.get(name, (name not in self._hidden_at_first, None))
            problem = filled.problems.get(name)
            if not (is_final or name in filled.values or problem == before[1]):
                problem = None
            sent[name] = is_visible, _ = name not in filled.hidden, problem
            if sent[name] != before:
                updates[one] = gr.update(visible=is_visible, **marked(name, problem))
        for number, (container, names) in enumerate(self._containers.items()):
            before = sent.get(number, not self._hidden_at_first.issuperset(names))
            sent[number] = not filled.hidden.issuperset(names)
            if sent[number] != before:
                updates[container] = gr.update(visible=sent[number])
            if is_final and container in self._contents and filled.problems.keys() & names:
                updates[container] = gr.update(visible=True, open=True)
                updates[self._contents[container]] = gr.update(visible=True)
        return updates | {self._sent: sent, self.command_box: filled.command_line}

    def _folder_if_empty(self, name: str) -> Any:
        return gr.skip() if name else self.new_folder()

    def _groups(self, names: list[str]) -> list[tuple[str, list[str]]]:
        """These options under the schema's headings, in the order in which those first occur."""
        headings = {name: heading for heading, own in option_groups(self._schema) for name in own}
        in_order = dict.fromkeys(headings[name] for name in names)
        return [(one, [name for name in names if headings[name] == one]) for one in in_order]

    def _container(self, kind: Any, names: list[str], **settings: Any) -> Any:
        container = kind(visible=not self._hidden_at_first.issuperset(names), **settings)
        self._containers[container] = names
        return container

    def _offers(self, held: Held) -> dict[Any, Any]:
        folders, widgets = self._place.folders, self.widgets
        offers = dict.fromkeys(PICKED, choices.models(folders))
        if "reward_model" in widgets:
            offers["reward_model"] = choices.reward_models(folders)
        if "dataset" in widgets:
            # Any row with a prompt can be evaluated, as it can be sampled from.
            deciders = (
                [held[widgets[n]] for n in ("stage", "task_type")]
                if "stage" in widgets
                else ["grpo"]
            )
            offers |= dict.fromkeys(DATASETS, choices.datasets(folders, *deciders))
        return {widgets[n]: gr.update(choices=names) for n, names in offers.items() if n in widgets}
