"""The official client against one real server, whose tiny model knows a few answers by heart."""

import asyncio
import json
import signal
import socket

import jsonschema
import openai
import pytest
from peft import LoraConfig, get_peft_model
from pydantic import BaseModel
from transformers import AutoModelForCausalLM

import strop
from support import END, EOS, add_call, chat

# The client calls /v1/completions deprecated, and warns of its own `parsed` field.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
DIGIT = {"enum": [1, 2, 3]}
ADD = {"name": "add", "parameters": {"properties": {"a": DIGIT}, "required": ["a"]}}
ADD["parameters"]["additionalProperties"] = False
TOOLS = [{"type": "function", "function": ADD}]
STRICT_TOOLS = [{"type": "function", "function": {"strict": True} | ADD}]
GREETING, THOUGHT = "你好 \U0001f44b\U0001f3fd ok", "想 <b"
CALLS = {"role": "assistant", "content": "Wait", "tool_calls": [add_call(a=1), add_call(a=2)]}
ROWS = [
    {"messages": chat("Hi", GREETING)},
    {"messages": chat("Why?", f"<think>\n{THOUGHT}\n</think>\n\nSo.")},
    *({"tools": tools, "messages": [*chat("Sum?"), CALLS]} for tools in (TOOLS, STRICT_TOOLS)),
]
OPENS_THOUGHT = "{% if opens and add_generation_prompt %}<think>{{ '\\n' }}{% endif %}"
QUEUE, BODY = 256, 50_000
ENDLESS = {"max_tokens": 8000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def models(roomy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    strop.train(
        model=roomy,
        dataset=ROWS,
        output_dir=folder / "run",
        add_special_tokens=TAGS,
        tuner_type="full",
        learning_rate=1e-2,
        max_steps=100,
        dtype="float32",
    )
    base = folder / "run/final"
    with (base / "chat_template.jinja").open("a") as template:
        template.write(OPENS_THOUGHT)
    for name in "ab":
        config = LoraConfig(init_lora_weights=False, lora_alpha=64, target_modules="all-linear")
        network = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
        network.save_pretrained(folder / name)
    return {"tiny": base, "a": folder / "a", "b": folder / "b"}


@pytest.fixture(scope="module")
def server(serving, models):
    flags = ["--served_model_name", "tiny", "--adapters", *(f"{n}={models[n]}" for n in "ab")]
    flags += ["--dtype", "float32", "--max_queue_size", QUEUE, "--max_body_bytes", BODY]
    with serving(models["tiny"], *flags, "--max_batch_size", 64) as running:
        yield running


@pytest.fixture(scope="module")
def engine(models):
    return strop.load(models["tiny"], dtype="float32")


def ask(server, question="Hi", **fields):
    fields = {"model": "tiny", "temperature": 0, "max_tokens": 200} | fields
    messages = chat(question) if isinstance(question, str) else question
    return server.client.chat.completions.create(messages=messages, **fields)


def both_ways(server, question, **fields):
    """The whole reply, once the joined stream has been found equal to it."""
    whole = ask(server, question, **fields)
    *chunks, last = ask(
        server, question, stream=True, stream_options={"include_usage": True}, **fields
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        pieces = [p for chunk in chunks for p in chunk.choices if p.index == choice.index]
        deltas = [piece.delta.model_dump() for piece in pieces]
        assert [delta["role"] for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
        assert [p.finish_reason for p in pieces if p.finish_reason] == [choice.finish_reason]
        for name in "content", "reasoning_content":
            parts = [delta[name] for delta in deltas if delta.get(name) is not None]
            assert ("".join(parts) if parts else None) == getattr(choice.message, name, None)
        streamed = [call for delta in deltas for call in delta["tool_calls"] or ()]
        calls = [call.function.model_dump() for call in choice.message.tool_calls or ()]
        assert [(call["index"], call["function"]) for call in streamed] == list(enumerate(calls))
        if choice.logprobs:
            entries = [entry for piece in pieces for entry in piece.logprobs.content]
            for one, other in zip(entries, choice.logprobs.content, strict=True):
                assert (one.token, one.bytes) == (other.token, other.bytes)
                assert one.logprob == pytest.approx(other.logprob, abs=1e-4)
    return whole


def arguments(choice):
    return [json.loads(call.function.arguments) for call in choice.message.tool_calls]


def test_a_chat_is_answered_in_whole_characters(server, engine):
    reply = both_ways(server, "Hi", logprobs=True, top_logprobs=3)
    (choice,), ((expected,),) = reply.choices, engine.generate([chat("Hi")], temperature=0)
    assert (choice.message.content, choice.finish_reason) == (GREETING, "stop")
    assert reply.usage.prompt_tokens == len(engine.renderer.prompt_ids(chat("Hi")))
    assert reply.usage.completion_tokens == len(expected.token_ids)
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == f"{GREETING}<|end|>"
    assert [entry.logprob for entry in entries] == pytest.approx(expected.logprobs, abs=1e-4)
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].token == e.token for e in entries)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 3, "stop": ["e", "ab"], "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": 1},
        {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.5, "ignore_eos": True},
        {"logit_bias": {EOS: 100}, "min_tokens": 7},
    ],
)
def test_sampling_fields_reach_the_engine(server, engine, fields):
    common = {"temperature": 3, "seed": 5}
    reply = both_ways(server, "Hm", max_tokens=40, logprobs=True, extra_body=fields, **common)
    keywords = {name.replace("min_tokens", "min_new_tokens"): v for name, v in fields.items()}
    (expected,) = engine.generate([chat("Hm")], max_new_tokens=40, **common, **keywords)
    assert [choice.message.content for choice in reply.choices] == [one.text for one in expected]
    assert [len(c.logprobs.content) for c in reply.choices] == [len(e.logprobs) for e in expected]


def test_a_stop_string_is_never_shown(server):
    (choice,) = both_ways(server, "Hi", stop="\U0001f44b\U0001f3fd o", seed=-1).choices
    assert (choice.message.content, choice.finish_reason) == ("你好 ", "stop")


@pytest.mark.parametrize("opens", [False, True])
def test_reasoning_is_set_apart(server, opens):
    extra = {"extra_body": {"chat_template_kwargs": {"opens": opens}}}
    message = both_ways(server, "Why?", **extra).choices[0].message
    assert (message.reasoning_content, message.content) == (THOUGHT, "So.")
    (cut,) = both_ways(server, "Why?", max_tokens=3 if opens else 5, **extra).choices
    assert (cut.message.reasoning_content, cut.message.content) == ("想", "")
    assert cut.finish_reason == "length"


@pytest.mark.parametrize("strict", [False, True])
def test_tool_calls_are_parsed_and_can_be_sent_back(server, engine, strict):
    tools = STRICT_TOOLS if strict else TOOLS
    (choice,) = both_ways(server, "Sum?", tools=tools).choices
    assert (choice.message.content, choice.finish_reason) == ("Wait", "tool_calls")
    assert arguments(choice) == [{"a": 1}, {"a": 2}]
    (single,) = both_ways(server, "Sum?", tools=tools, parallel_tool_calls=False).choices
    assert arguments(single) == [{"a": 1}]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "3"}
        for call in choice.message.tool_calls
    ]
    history = [*chat("Sum?"), choice.message, *results]
    expected = engine.renderer.prompt_ids([*chat("Sum?"), CALLS, *results], tools)
    assert ask(server, history, tools=tools, max_tokens=1).usage.prompt_tokens == len(expected)


def test_tool_choice(server):
    (plain,) = both_ways(server, "Hi", tools=TOOLS, tool_choice="none").choices
    assert (plain.message.content, plain.message.tool_calls) == (GREETING, None)
    tools = [*TOOLS, {"type": "function", "function": {"name": "wave"}}]
    forced = {"tools": tools, "temperature": 2, "seed": 0, "n": 3, "logit_bias": {END: 100}}
    for choice in both_ways(server, "Hi", tool_choice="required", **forced).choices:
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        assert arguments(choice)[0] in ({}, {"a": 1}, {"a": 2}, {"a": 3})
    named = {"type": "function", "function": {"name": "wave"}}
    for choice in both_ways(server, "Sum?", tool_choice=named, **forced).choices:
        assert [(c.function.name, c.function.arguments) for c in choice.message.tool_calls] == [
            ("wave", "{}")
        ]


def test_json_is_forced_after_any_reasoning(server, engine):
    class Verdict(BaseModel):
        right: bool

    fields = {"model": "tiny", "messages": chat("Why?"), "response_format": Verdict}
    fields |= {"temperature": 0, "extra_body": {"chat_template_kwargs": {"opens": True}}}
    with server.client.chat.completions.stream(**fields) as stream:
        message = stream.get_final_completion().choices[0].message
    assert isinstance(message.parsed, Verdict) and message.reasoning_content == THOUGHT
    assert ask(server, [*chat("Why?"), message, *chat("Hi")], max_tokens=1).choices

    braces = {engine.renderer.text_ids("}")[-1]: 100}
    reply = both_ways(server, "Hi", response_format={"type": "json_object"}, logit_bias=braces)
    assert json.loads(reply.choices[0].message.content) == {}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": DIGIT}}
    text = server.client.completions.create(
        model="tiny", prompt="a", extra_body={"response_format": wanted}
    )
    jsonschema.validate(json.loads(text.choices[0].text), DIGIT)


def test_completions(server, engine):
    prompts, common = ["你好", [5, 6, 7]], {"n": 2, "seed": 1, "temperature": 2}
    fields = {"model": "tiny", "prompt": prompts, "logprobs": 2, **common}
    whole = server.client.completions.create(**fields)
    pieces = [c.choices[0] for c in server.client.completions.create(stream=True, **fields)]
    groups = engine.generate(prompts, max_new_tokens=16, **common)
    for choice, expected in zip(whole.choices, [*groups[0], *groups[1]], strict=True):
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text == expected.text
        assert own[-1].finish_reason == choice.finish_reason == expected.finish_reason
        for name in "tokens", "text_offset":
            joined = [item for piece in own for item in getattr(piece.logprobs, name)]
            assert joined == getattr(choice.logprobs, name)
        assert choice.logprobs.token_logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert all(len(top) in (2, 3) for top in choice.logprobs.top_logprobs)
    assert whole.usage.prompt_tokens == 7 + 3
    echoed = server.client.completions.create(model="tiny", prompt="你好", echo=True, **common)
    assert echoed.choices[0].text == "你好" + groups[0][0].text


def test_model_chooses_the_adapter(server, models):
    assert [model.id for model in server.client.models.list()] == list(models)
    assert server.client.models.retrieve("a").max_model_len == 8192
    fields = {"prompt": "Hi", "temperature": 0, "logprobs": 0, "max_tokens": 4}
    found = {}
    for name, path in models.items():
        reply = server.client.completions.create(model=name, **fields)
        found[reply.model] = reply.choices[0].logprobs.token_logprobs
        alone = strop.load(path, dtype="float32").generate("Hi", temperature=0, max_new_tokens=4)
        assert found[name] == pytest.approx(alone[0][0].logprobs, abs=1e-4)
    assert len({round(logprobs[0], 3) for logprobs in found.values()}) == 3
    with pytest.raises(openai.NotFoundError, match="not served here"):
        ask(server, model=str(models["a"]))


def part(kind, **content):
    return {"messages": [{"role": "user", "content": [{"type": kind, kind: content}]}]}


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": content}}}


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_not_honoured_is_refused(server, stream):
    for fields, cause in [
        ({"temperatur": 1}, "'temperatur' is not supported. Did you mean 'temperature'"),
        ({"store": True}, "'store' is not valid"),
        ({"modalities": ["audio"]}, "'modalities' is not valid"),
        ({"reasoning_effort": "low"}, "no reasoning_effort"),
        ({"n": 129}, "'n' is not valid"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"max_tokens": 8192}, "maximum context length is 8192"),
        ({"messages": chat("a" * 9000)}, "maximum context length is 8192"),
        ({"max_completion_tokens": 3}, "differ"),
        ({"min_tokens": 201}, "min_tokens is above"),
        ({"logit_bias": {"9999": 1}}, "token id 9999"),
        ({"messages": []}, "'messages' is not valid"),
        ({"messages": [{"role": "usr", "content": "a"}]}, "unknown role"),
        ({"messages": [{"role": "user", "content": "a", "colour": "red"}]}, "colour"),
        (part("input_audio", data=""), "Only text"),
        (part("file", file_id="a"), "Only text"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": [{"type": "web_search"}]}, "'tools' is not valid|'function' is required"),
        ({"chat_template_kwargs": {"messages": []}}, "can't set messages"),
        ({"response_format": {"type": "json_schema"}}, "json_schema goes with"),
        (schema({"type": "colour"}), "can't be used"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            ask(server, stream=stream, extra_body=fields)
        assert caught.value.type == "invalid_request_error"
    for fields in {"suffix": "a"}, {"best_of": 2}, {"echo": True, "logprobs": 0}, {"prompt": [-1]}:
        with pytest.raises(openai.BadRequestError):
            server.client.completions.create(
                model="tiny", stream=stream, **{"prompt": "a"} | fields
            )
    with pytest.raises(openai.BadRequestError, match="answers at /v1/chat"):
        server.client.embeddings.create(model="tiny", input="a")


def test_no_url_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        for fields in part("image_url", url=url), schema({"$ref": url}):
            with pytest.raises(openai.BadRequestError):
                ask(server, extra_body=fields)
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_bad_bodies_and_web_pages_are_turned_away(server):
    def status(content=b'{"prompt": "a"}', **headers):
        headers = {"content-type": "application/json"} | headers
        reply = server.http.post("/v1/completions", content=content, headers=headers)
        assert reply.is_success or reply.json()["error"]["message"]
        return reply.status_code

    assert status() == status(host="localhost:1") == status(host="[::1]:1") == 200
    for body in b"", b"{", b"[]", b"[" * 9999, b'{"prompt": "\\ud83d"}', b'{"prompt": "\xff"}':
        assert status(body) == 400
    assert status(b" " * (BODY + 1)) == status(iter([b" " * BODY, b"{}"])) == 413
    assert status(host="site.example") == status(origin="https://site.example") == 403
    assert status(host="127.0.0.1.site.example") == status(origin="null") == 403
    assert status(**{"content-type": "text/plain"}) == 415
    assert {server.http.get(p).status_code for p in ("/docs", "/redoc", "/openapi.json")} == {404}


def run_clients(server, work):
    async def run():
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="-", max_retries=0
        ) as client:
            return await work(client)

    return asyncio.run(run())


def test_200_clients_of_which_a_third_leave(server):
    async def client_number(client, number):
        leaves = number % 3 == 0
        stream = await client.chat.completions.create(
            model="tiny",
            messages=chat("Hi"),
            temperature=0,
            stream=True,
            **ENDLESS if leaves else {},
        )
        text = ""
        async with stream:
            async for chunk in stream:
                text += chunk.choices[0].delta.content or ""
                if leaves and text:
                    return None
        return text

    before = server.metric("requests_total", outcome="abandoned")
    texts = run_clients(
        server, lambda c: asyncio.gather(*(client_number(c, n) for n in range(200)))
    )
    assert texts == [None if number % 3 == 0 else GREETING for number in range(200)]
    server.wait_for("requests_total", before + 67, outcome="abandoned")
    server.wait_for("kv_pages_used", 0)
    assert server.metric("kv_pages", model="tiny") > 0 == server.metric("queue_size")


def test_a_full_queue_gives_429_until_its_clients_leave(server):
    async def work(client):
        # Neither has had a byte when it leaves, and the second is still waiting for the first.
        fields = {"model": "tiny", "messages": chat("Hi"), "n": QUEUE // 2, **ENDLESS}
        waiting = []
        for stream in False, True:
            call = client.chat.completions.create(stream=stream, **fields)
            waiting.append(asyncio.create_task(call))
            await asyncio.to_thread(server.wait_for, "queue_size", QUEUE // 2 * len(waiting))
        with pytest.raises(openai.RateLimitError):
            await client.completions.create(model="tiny", prompt="a")
        assert server.metric("kv_pages_used") > 0
        assert all(task.cancel() for task in waiting)
        await asyncio.wait(waiting)

    before = server.metric("generation_tokens_total")
    run_clients(server, work)
    server.wait_for("queue_size", 0)
    server.wait_for("kv_pages_used", 0)
    assert server.metric("generation_tokens_total") - before < 64 * ENDLESS["max_tokens"]
    assert ask(server).choices[0].message.content == GREETING


def test_sigterm_ends_streams_and_exits_cleanly(server):
    """It ends the server, so it comes last."""
    stream = ask(server, stream=True, n=32, **ENDLESS)
    next(stream)
    server.process.send_signal(signal.SIGTERM)
    with pytest.raises(openai.APIError, match="server has stopped"):
        list(stream)
    assert server.process.wait(60) == 0
    assert "leaked" not in server.log.read_text()
