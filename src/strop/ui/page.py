"""Puts the tabs together."""

from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI

from strop.ui.folders import Folders
from strop.ui.jobs import Jobs
from strop.ui.markup import tag
from strop.ui.tabs import chat, evaluate, export, rollouts, runs, serve, train
from strop.ui.watching import Runs
from strop.ui.widgets import QUIETLY, Place
from strop.ui.words import t, translated

TABS = {
    "Train": train,
    "Runs": runs,
    "Rollouts": rollouts,
    "Chat": chat,
    "Evaluate": evaluate,
    "Export": export,
    "Serve": serve,
}
LANGUAGES = [("English", "en"), ("中文", "zh")]
_RECALL_LANGUAGE = """
() => localStorage.getItem('strop-language') ?? (navigator.language.startsWith('zh') ? 'zh' : 'en')
"""
_APPLY_LANGUAGE = """
(language) => {
    localStorage.setItem('strop-language', language);
    document.documentElement.lang = document.body.dataset.language = language;
    return language;
}
"""


def build_app(folders: Folders) -> FastAPI:
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    return gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        build_page(folders),
        "",
        theme=gr.themes.Default(primary_hue="indigo", neutral_hue="slate", **fonts).set(
            body_text_color_subdued="*neutral_500"
        ),
        # In the head, Gradio leaves the selectors as they are.
        head=f"<style>{Path(__file__).with_name('style.css').read_text()}</style>",
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        pwa=False,
    )


def build_page(folders: Folders) -> gr.Blocks:
    jobs, places = Jobs(folders.runs), list[Place]()
    with gr.Blocks(title="Strop", analytics_enabled=False, fill_width=True) as page:
        with gr.Row(elem_id="header"):
            gr.HTML(
                tag("h1", "Strop", tag("small", t("From a data file to a better model"))),
                apply_default_css=False,
            )
            language = gr.Radio(
                LANGUAGES, value="en", container=False, scale=0, min_width=220, elem_id="language"
            )
        with gr.Tabs():
            for title, module in TABS.items():
                with gr.Tab(title, elem_id=f"tab-{title.lower()}") as tab:
                    openings = [tab.select, *[page.load] * (not places)]
                    places.append(Place(folders, jobs, Runs(folders, jobs), openings))
                    module.build(places[-1])
        timers = [place.timer for place in places]
        for place in places:  # only the tab in view asks for news
            gr.on(place.openings, partial(_only, place.timer, timers), None, timers, **QUIETLY)
        labels = labels_of(page)
        page.load(None, None, language, js=_RECALL_LANGUAGE)
        language.change(
            partial(_relabelled, labels), language, list(labels), js=_APPLY_LANGUAGE, **QUIETLY
        )
    return page.queue(default_concurrency_limit=None)


def labels_of(page: gr.Blocks) -> dict[Any, dict[str, str]]:
    """The texts that Gradio shows itself. An option goes by its name, in any language."""
    labels = {}
    for block in page.blocks.values():
        names = ["value"] if isinstance(block, gr.Button) else ["label", "placeholder"]
        texts = {name: text for name in names if (text := getattr(block, name, None))}
        if texts and "field" not in (block.elem_classes or ()):
            labels[block] = texts
    return labels


def _relabelled(labels: dict[Any, dict[str, str]], language: str) -> list[Any]:
    return [
        gr.update(**{name: translated(text, language) for name, text in texts.items()})
        for texts in labels.values()
    ]


def _only(active: gr.Timer, timers: list[gr.Timer]) -> list[Any]:
    return [gr.update(active=timer is active) for timer in timers]
