"""From a request's fields to what the engine is asked for, and how to read its answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from strop.data.conversation import Message
from strop.data.layouts import read_messages
from strop.data.layouts.messages import read_tools
from strop.data.templates.calls import HERMES
from strop.engine import Engine, Request
from strop.engine.grammar import Constraint
from strop.errors import StropError
from strop.limits import is_far_too_long
from strop.options import SamplingOptions, parse_options
from strop.server.answers import AnswerReader, Calling
from strop.server.dialect import Dialect
from strop.server.errors import ApiError
from strop.server.fields import (
    MOST_COMPLETIONS,
    ChatFields,
    CompletionFields,
    GenerationFields,
    ToolFields,
    listed,
)
from strop.server.grammar import AnswerGrammar

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
COLDEST = 1e-5  # dividing logits by less could overflow, and is as good as greedy
_SAME_NAMES = SamplingOptions.model_fields.keys() & GenerationFields.model_fields.keys()
_SET_BY_SERVER = {"self", "messages", "tools", "add_generation_prompt", "chat_template", "tokenize"}


@dataclass(frozen=True)
class Prompts:
    requests: list[Request]
    new_reader: Callable[[], AnswerReader] | None = None  # in a chat
    echoes: list[str] = field(default_factory=list)


def chat_prompts(fields: ChatFields, engine: Engine, dialect: Dialect) -> Prompts:
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    if len({fields.max_tokens, fields.max_completion_tokens} - {None}) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ.", "max_tokens")
    offered = [] if fields.tool_choice == "none" else fields.tools
    text = engine.renderer.prompt_text(
        text_messages(fields.messages), read_tools(offered), **_variables(fields, dialect)
    )
    _refuse_far_too_long(text, engine)
    ids = engine.renderer.pieces.encode([text])[0].tolist()
    calling, schema = _calling(fields, dialect), _schema(fields)
    forced = fields.tool_choice not in ("auto", "none")
    settings: dict[str, Any] = {"top_logprobs": fields.top_logprobs}
    if forced or schema is not None or any(tool["function"].get("strict") for tool in offered):
        if fields.ignore_eos:
            raise ApiError(400, "ignore_eos can't be used with a forced format.", "ignore_eos")
        settings["grammar"] = AnswerGrammar(dialect, ids).lark(schema, calling, forced)
    request = _request(
        ids, fields, fields.max_completion_tokens or fields.max_tokens, engine, settings
    )
    new_reader = partial(AnswerReader, dialect.thought, dialect.thought_is_open(ids), calling)
    return Prompts([request], new_reader)


def completion_prompts(fields: CompletionFields, engine: Engine, _: Dialect) -> Prompts:
    if fields.best_of not in (None, fields.n):
        raise ApiError(400, "best_of is supported only if it equals n.", "best_of")
    if fields.echo and fields.logprobs is not None:
        raise ApiError(
            400, "A prompt's log-probs are not supported: drop echo or logprobs.", "echo"
        )
    prompts, renderer = listed(fields.prompt), engine.renderer
    if len(prompts) * fields.n > MOST_COMPLETIONS:
        raise ApiError(400, f"A request may ask for {MOST_COMPLETIONS} completions at most.", "n")
    settings = {"top_logprobs": fields.logprobs or 0, "json_schema": _schema(fields)}
    ids, requests = [], []
    for prompt in prompts:
        if isinstance(prompt, str):
            _refuse_far_too_long(prompt, engine)
        ids.append(one := renderer.text_ids(prompt) if isinstance(prompt, str) else prompt)
        room = max(engine.longest - len(one), 1)
        most = fields.max_tokens or min(max(COMPLETION_TOKENS, fields.min_tokens), room)
        requests.append(_request(one, fields, most, engine, settings))
    if not fields.echo:
        return Prompts(requests)
    if not all(0 <= token < len(renderer.tokenizer) for one in ids for token in {*one}):
        raise ApiError(400, "The prompt has a token id that the tokenizer lacks.", "prompt")
    return Prompts(
        requests, echoes=[p if isinstance(p, str) else renderer.decode(p) for p in prompts]
    )


def text_messages(written: list[dict[str, Any]]) -> list[Message]:
    for message in written:
        parts = content if isinstance(content := message.get("content"), list) else []
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            raise ApiError(400, "Only text is supported: no images, audio or files.", "messages")
        # OpenAI's client adds these to a reply, and its users send that back as it is.
        message.pop("parsed", None)
        for call in calls if isinstance(calls := message.get("tool_calls"), list) else []:
            if isinstance(call, dict) and isinstance(call.get("function"), dict):
                call["function"].pop("parsed_arguments", None)
    unused: list[str] = []
    messages = read_messages(written, unused=unused)
    if unused:
        raise ApiError(400, f"Strop does not support {unused[0]:.80}.", "messages")
    return messages


def _refuse_far_too_long(text: str, engine: Engine) -> None:
    if is_far_too_long(text, engine.longest, engine.renderer.text_ids):
        raise _too_long(engine, f"The prompt has over {2 * engine.longest}.")


def _too_long(engine: Engine, cause: str) -> ApiError:
    message = f"The model's maximum context length is {engine.longest} tokens. {cause}"
    return ApiError(400, message, code="context_length_exceeded")


def _request(
    ids: list[int],
    fields: GenerationFields,
    most: int | None,
    engine: Engine,
    settings: dict[str, Any],
) -> Request:
    """Without `most`, a completion may fill the context."""
    room = engine.longest - len(ids)
    if room < (most or 1):
        cause = f"The prompt has {len(ids)}, and the completion needs room for {most or 1}."
        raise _too_long(engine, cause)
    if fields.min_tokens > (most or room):
        raise ApiError(400, f"min_tokens is above the most tokens, {most or room}.", "min_tokens")
    values = {name: getattr(fields, name) for name in _SAME_NAMES} | settings
    values |= {"max_new_tokens": most or room, "min_new_tokens": fields.min_tokens}
    values["seed"] = None if fields.seed is None else fields.seed % 2**64  # it may be negative
    values["temperature"] = fields.temperature if fields.temperature >= COLDEST else 0
    options = parse_options(SamplingOptions, values)
    if (logprobs := getattr(fields, "logprobs", None)) is not None and logprobs is not False:
        try:
            engine.check_logprobs(options)
        except StropError as error:
            raise ApiError(400, str(error), "logprobs") from None
    if options.constraints:
        try:
            Constraint(engine.renderer, options)  # compiled here, it holds up no other request
        except StropError as error:
            field = "response_format" if fields.response_format else "tools"
            raise ApiError(
                400, f"A schema can't be used:{str(error).partition(':')[2]}", field
            ) from None
    return Request(ids, options)


def _variables(fields: ChatFields, dialect: Dialect) -> dict[str, Any]:
    variables = fields.chat_template_kwargs
    if taken := _SET_BY_SERVER & variables.keys():
        raise ApiError(400, f"chat_template_kwargs can't set {min(taken)}.", "chat_template_kwargs")
    if fields.reasoning_effort is None:
        return variables
    if "reasoning_effort" not in dialect.template:
        raise ApiError(400, "This model's template has no reasoning_effort.", "reasoning_effort")
    return variables | {"reasoning_effort": fields.reasoning_effort}


def _schema(fields: GenerationFields) -> dict[str, Any] | None:
    wanted = fields.response_format
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError(400, "json_schema goes with the type json_schema.", "response_format")
    if wanted.json_schema:
        return wanted.json_schema.content
    return {"type": "object"} if wanted.type == "json_object" else None


def _calling(fields: ChatFields, dialect: Dialect) -> Calling | None:
    choice, tools, parallel = fields.tool_choice, fields.tools, fields.parallel_tool_calls
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if isinstance(choice, ToolFields):
        tools = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
        parallel = False
    if not tools:
        raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
    if choice == "auto" and not dialect.call_tags:
        raise ApiError(
            400,
            "Strop can't read this model's own form of tool calls. Set tool_choice to required, or "
            "name a tool.",
            "tool_choice",
        )
    return Calling(dialect.call_tags or HERMES, tools, parallel)
