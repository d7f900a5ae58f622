"""Chat goes through `strop serve`, so that the UI's own process never holds a model."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

import httpx

from strop.data.conversation import Message
from strop.errors import StropError
from strop.options.data import TokenizerOptions
from strop.runs.source import locate, run_of, starting_model
from strop.ui.jobs import Job, Jobs

BASE, TUNED = "base", "tuned"


def load_models(jobs: Jobs, model: str, title: str, trusts: bool) -> None:
    """The model and the one that it was tuned from, in place of those that were loaded before."""
    source = locate(TokenizerOptions(model=model, trust_remote_code=trusts))
    settings, base = source.settings(), starting_model(source)
    unload_models(jobs)
    # Both are prompted as the tuned one was trained, or the comparison would be of prompts.
    shared = ["--port=0", *["--trust_remote_code"] * trusts]
    shared += [f"--system={settings['system']}"] if settings.get("system") else []
    if variables := settings.get("chat_template_kwargs"):
        shared.append(f"--chat_template_kwargs={json.dumps(variables)}")

    def serve(names: list[str], *flags: str) -> None:
        key, named = secrets.token_hex(16), f"--served_model_name={names[0]}"
        facts = {"title": f"chat {title}", "model": title, "names": names, "token": key}
        jobs.start("chat", ["serve", *flags, named, *shared], key, **facts)

    start = (
        [f"--model={base.base}", *[f"--adapter={base.adapter}"] * bool(base.adapter)]
        if base
        else []
    )
    if template := run_of(source).get("chat_template"):
        start.append(f"--chat_template={template}")
    if base and source.adapter:  # on one copy of the weights
        serve([BASE, TUNED], *start, f"--adapters={TUNED}={source.adapter}")
        return
    if base:
        serve([BASE], *start)
    serve([TUNED], f"--model={model}")


def unload_models(jobs: Jobs) -> None:
    jobs.discard("chat")


def loaded_models(jobs: Jobs) -> dict[str, Job]:
    """The server of each side, which may still be starting or may have failed."""
    current = [job for job in jobs.of_kind("chat") if job.state in ("running", "failed")]
    servers = {name: job for job in reversed(current) for name in job.facts["names"]}
    return {name: servers[name] for name in (BASE, TUNED) if name in servers}


def answer(job: Job, name: str, messages: list[Message], **sampling: Any) -> Iterator[str]:
    """Piece by piece."""
    request = {"model": name, "messages": messages, "stream": True, **sampling}
    headers = {"authorization": f"Bearer {job.facts['token']}"}
    try:
        with httpx.stream(
            "POST",
            f"{job.url}/chat/completions",
            json=request,
            headers=headers,
            timeout=600,
            trust_env=False,
        ) as reply:
            for line in reply.iter_lines():
                if (content := line.removeprefix("data: ")).startswith("{"):
                    yield _text_of(json.loads(content))
    except httpx.HTTPError as error:
        raise StropError(f"The model's server did not answer: {error}") from None


def _text_of(chunk: dict[str, Any]) -> str:
    if "error" in chunk:
        raise StropError(chunk["error"]["message"])
    deltas = [choice["delta"] for choice in chunk["choices"]]
    calls = [
        json.dumps(call["function"]) for delta in deltas for call in delta.get("tool_calls") or ()
    ]
    texts = [delta.get(name) or "" for delta in deltas for name in ("reasoning_content", "content")]
    return "".join(texts + calls)
