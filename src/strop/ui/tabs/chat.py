import time
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

import gradio as gr

from strop.data.conversation import Message
from strop.errors import StropError
from strop.ui import choices
from strop.ui.chatting import BASE, TUNED, answer, load_models, loaded_models, unload_models
from strop.ui.markup import Html, escaped, notice, tag
from strop.ui.views.runs import badge
from strop.ui.widgets import QUIETLY, Place, board, offering, reporting
from strop.ui.words import t

SIDES = {BASE: t("Base model"), TUNED: t("Tuned model")}
SECONDS_BETWEEN_PIECES = 0.1
Talks = dict[str, list[Message]]  # by side


def build(place: Place) -> None:
    talks = gr.State({})
    with gr.Row(elem_classes="controls"):
        model = gr.Dropdown(
            label="Run or model", allow_custom_value=True, scale=6, elem_id="chat-model"
        )
        load = gr.Button("Load", variant="primary", scale=1, min_width=110)
        unload = gr.Button("Unload", scale=1, min_width=110)
    trust = gr.Checkbox(
        label="trust_remote_code", visible=place.folders.allows_code, elem_classes="field"
    )
    problems, servers = board("chat-problems"), board("chat-servers")
    shown = board("chat-talks")
    with gr.Row(elem_classes="controls"):
        message = gr.Textbox(
            label="Message",
            placeholder="Enter sends it to both models",
            scale=6,
            elem_id="chat-message",
        )
        send = gr.Button("Send", variant="primary", scale=1, min_width=110)
        clear = gr.Button("Clear", scale=1, min_width=110)
    with gr.Row():
        system = gr.Textbox(
            label="System prompt", placeholder="the one that the model was tuned with", scale=3
        )
        temperature = gr.Slider(0, 2, 0, step=0.05, label="Temperature", buttons=[])
        length = gr.Slider(
            1, 4096, 256, step=1, label="Most new tokens", buttons=[], elem_id="chat-length"
        )

    def offer(name: str | None) -> Any:
        names = choices.models(place.folders)
        loaded = [job.facts["model"] for job in loaded_models(place.jobs).values()]
        return offering(names, name, next(iter(loaded + names), None))

    gr.on(place.openings, offer, model, model, **QUIETLY)
    place.watch(partial(_servers, place), [], servers)
    load.click(reporting(partial(_load, place)), [model, trust], problems, **QUIETLY)
    unload.click(partial(unload_models, place.jobs), **QUIETLY)
    inputs, outputs = (
        [talks, message, system, temperature, length],
        [talks, message, shown, problems],
    )
    sending = gr.on(
        [send.click, message.submit],
        partial(_send, place),
        inputs,
        outputs,
        **QUIETLY | {"queue": True},
    )
    forgetting = [clear.click, load.click, unload.click]
    gr.on(forgetting, lambda: ({}, ""), None, [talks, shown], cancels=sending, **QUIETLY)


def _load(place: Place, name: str | None, trusts: bool) -> Html:
    if not name:
        return notice(t("Choose a run or a model first."), kind="problem")
    load_models(
        place.jobs,
        place.folders.resolved("model", name),
        name,
        trusts and place.folders.allows_code,
    )
    return Html()


def _servers(place: Place) -> Html:
    if not (servers := loaded_models(place.jobs)):
        return notice(t("Load a run, to talk to it beside the model that it started from."))

    def head(side: str) -> Html:
        job = servers[side]
        state = "failed" if not job.is_alive else "running" if job.url else "starting"
        title = tag("h3", SIDES[side] if len(servers) > 1 else t("Model"))
        name = side == TUNED and tag("small", job.facts["model"])
        return tag(
            "div",
            tag("header", title, badge(state), name),
            state == "failed" and notice(job.cause, kind="problem"),
        )

    return tag("div.sides", map(head, servers))


def _send(
    place: Place, before: Talks, text: str, system: str, temperature: float, length: int
) -> Iterator[tuple[Any, ...]]:
    """A message that is not answered stays in its box."""
    servers = loaded_models(place.jobs)
    if not (text and servers and all(job.is_alive and job.url for job in servers.values())):
        waiting = bool(text) and notice(
            t("Load a model, and wait until it is running."), kind="problem"
        )
        yield gr.skip(), gr.skip(), gr.skip(), escaped(waiting)
        return
    talks = {side: [*before.get(side, ()), {"role": "user", "content": text}] for side in servers}
    opening = [{"role": "system", "content": system}] if system else []
    sampling = {"temperature": temperature, "max_tokens": int(length)}
    streams = [
        answer(job, side, opening + talks[side], **sampling) for side, job in servers.items()
    ]
    for talk in talks.values():
        talk.append({"role": "assistant", "content": ""})
    yield gr.skip(), "", _talks(talks), ""
    shown_at = time.monotonic()
    try:
        for pieces in zip_longest(*streams, fillvalue=""):
            for talk, piece in zip(talks.values(), pieces, strict=True):
                talk[-1]["content"] += piece
            if time.monotonic() - shown_at > SECONDS_BETWEEN_PIECES:
                yield gr.skip(), gr.skip(), _talks(talks), gr.skip()
                shown_at = time.monotonic()
    except StropError as error:
        yield gr.skip(), text, _talks(before), notice(error, kind="problem")
        return
    yield talks, gr.skip(), _talks(talks), gr.skip()


def _talks(talks: Talks) -> Html:
    def column(side: str) -> Html:
        turns = (tag(f"div.text.{m['role']}", m["content"]) for m in talks[side])
        return tag("div.talk", tag("div", turns), data_side=side)

    return tag("div.sides", map(column, talks))
