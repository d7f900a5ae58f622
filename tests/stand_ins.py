"""Stand-ins for SGLang and LMDeploy, which need a GPU, built from the real packages' source.

Each name, argument and result key is looked up there. They answer a prompt with its last three
tokens and a stop token, or without end if it is to be ignored, and write down what they are asked.
"""

import ast
import asyncio
import dataclasses
import enum
import itertools
import json
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pydantic.dataclasses

MODULES = {
    "sglang": {"srt/entrypoints/engine.py": "Engine", "srt/server_args.py": "ServerArgs"},
    "lmdeploy": {
        "__init__.py": "GenerationConfig PytorchEngineConfig TurbomindEngineConfig VisionConfig "
        "pipeline"
    },
}


def install(name, source, folder):
    """Makes the package `name` in `folder`."""
    for file, names in MODULES[name].items():
        real = (source / file).read_text()
        assert all(f"class {one}" in real or f"'{one}'" in real for one in names.split())
        (path := folder / name / file).parent.mkdir(parents=True, exist_ok=True)
        made = f"stand_ins.{name}(Path({str(source)!r}))"
        path.write_text(f"import stand_ins\nfrom pathlib import Path\nglobals().update({made})\n")


def note(kind, **values):
    with Path(os.environ["STAND_IN_NOTES"]).open("a") as file:
        print(json.dumps({"kind": kind, **values}, default=vars), file=file)


def find(path, *names):
    node = ast.parse(path.read_text())
    for name in names:
        (node,) = (child for child in node.body if getattr(child, "name", None) == name)
    return node


def run(node, **names):
    """The real definition itself."""
    exec(f"from __future__ import annotations\n{ast.unparse(node)}", names)
    return names[node.name]


def binder(path, *names):
    """A function with the real one's parameters, which returns its arguments."""
    arguments = ast.unparse(find(path, *names).args)
    return run(ast.parse(f"def bind({arguments}): return locals()").body[0])


def fields(node):
    return [line.target.id for line in node.body if isinstance(line, ast.AnnAssign)]


def mentions(node, *pieces):
    text = ast.unparse(node)
    assert all(piece in text for piece in pieces), pieces


async def answer(prompt, stop_ids, most, ignores_eos):
    tokens = itertools.cycle(prompt[-3:]) if ignores_eos else [*prompt[-3:], stop_ids[-1]]
    for token in itertools.islice(tokens, most):
        await asyncio.sleep(60 if prompt[0] == 99 and token == prompt[-1] else 0)
        yield token


def sglang(source):
    file, manager = (
        source / "srt/entrypoints/engine.py",
        source / "srt/managers/tokenizer_manager.py",
    )
    groups = (ast.parse(p.read_text()).body for p in source.glob("srt/arg_groups/fields/*.py"))
    classes = [node for body in groups for node in body if isinstance(node, ast.ClassDef)]
    names = {name for node in classes for name in fields(node)}
    server_args = dataclasses.make_dataclass("ServerArgs", [(name, object, None) for name in names])
    sampling = fields(find(source / "srt/sampling/sampling_params.py", "SamplingParams"))

    class Engine:
        def __init__(self, **arguments):
            server_args(**arguments)
            note("start", **arguments)
            self.longest = (arguments.get("context_length") or 512) - 6
            mentions(find(file, "Engine", "__init__"), "self.tokenizer_manager = tokenizer_manager")
            abort = binder(manager, "TokenizerManager", "abort_request")
            self.tokenizer_manager = SimpleNamespace(
                abort_request=lambda *given: note("abort", rid=abort(None, *given)["rid"])
            )
            self.results = find(manager, "TokenizerManager")
            mentions(self.results, "'meta_info': meta_info", "'finish_reason': ", "'embedding': ")
            mentions(self.results, "['output_token_logprobs'] =", "['output_top_logprobs'] =")
            mentions(self.results, "(logprob, token_id, None)", "finish_reason['message']")
            mentions(self.results, "finish_reason.get('type') != 'abort'")
            self.bind = {m: binder(file, "Engine", m) for m in ("async_generate", "async_encode")}

        def get_server_info(self):
            mentions(find(file, "Engine", "get_server_info"), "scheduler_infos[0]")
            scheduler = find(source / "srt/managers/scheduler.py", "Scheduler", "get_init_info")
            mentions(scheduler, "'max_req_input_len'")
            return {"max_req_input_len": self.longest}

        def shutdown(self):
            find(file, "Engine", "shutdown")
            note("close")

        async def async_encode(self, **given):
            return {"embedding": [self.bind["async_encode"](None, **given)["input_ids"][-1], 1.0]}

        async def async_generate(self, **given):
            call = self.bind["async_generate"](None, **given)
            assert call["stream"] and call["return_logprob"]
            assert call["sampling_params"].keys() <= {*sampling}
            note("generate", rid=call["rid"], **call["sampling_params"])
            return self.outputs(
                call["input_ids"], call["sampling_params"], call["top_logprobs_num"]
            )

        async def outputs(self, prompt, params, listed):
            info = {"finish_reason": None, "output_token_logprobs": [], "output_top_logprobs": []}
            if prompt[0] == 98 or "STAND_IN_FAILS" in os.environ:
                yield {"meta_info": info | {"finish_reason": {"type": "abort", "message": "No."}}}
            limits = params["stop_token_ids"], params["max_new_tokens"], params["ignore_eos"]
            async for token in answer(prompt, *limits):
                info["output_token_logprobs"].append((-0.5, token, None))
                info["output_top_logprobs"].append([(-0.5, token, None), (-1.5, 7, None)][:listed])
                yield {"meta_info": info}
            yield {"meta_info": info | {"finish_reason": {"type": "length"}}}

    return {"Engine": Engine, "ServerArgs": server_args}


def lmdeploy(source):
    """Its configs are the real classes, with their own checks."""
    messages, core = source / "messages.py", source / "serve/core/async_engine.py"
    known = {"enum": enum, "dataclass": dataclasses.dataclass, "dataclasses": dataclasses}
    known |= {"pydantic_dataclass": pydantic.dataclasses.dataclass, "Any": object}
    known |= {
        "EngineRole": SimpleNamespace(Hybrid=1),
        "MigrationBackend": SimpleNamespace(DLSlime=1),
    }
    known |= {"__name__": __name__, "QuantPolicy": run(find(messages, "QuantPolicy"), enum=enum)}
    globals()["Any"] = object  # pydantic looks annotations up here
    names = MODULES["lmdeploy"]["__init__.py"].split()[:-1]
    configs = {name: run(find(messages, name), **known) for name in names}
    output = run(find(core, "GenOut"), **known)
    bind = {name: binder(core, "AsyncEngine", name) for name in ("preprocess", "generate")}

    class AsyncEngine:
        async def preprocess(self, **given):
            call = bind["preprocess"](None, **given)
            assert call["messages"] is None and not call["kwargs"]
            note("generate", **vars(call["gen_config"]))
            return call

        async def generate(self, *given, **keywords):
            request = bind["generate"](None, *given, **keywords)["request"]
            config, stops = request["gen_config"], request["gen_config"].stop_token_ids
            try:
                limits = stops, config.max_new_tokens, config.ignore_eos
                async for token in answer(request["input_ids"], *limits):
                    is_shown = token not in stops or config.include_stop_str_in_output
                    yield output("", 0, 0, token_ids=[token] * is_shown)
            except asyncio.CancelledError:
                note("abort")
                raise

    def pipeline(*given, **keywords):
        call = binder(source / "api.py", "pipeline")(*given, **keywords)
        vision = find(source / "serve/core/vl_async_engine.py", "VLAsyncEngine", "__init__")
        assert call["kwargs"].keys() <= {argument.arg for argument in vision.args.args}
        real, config = find(source / "pipeline.py", "Pipeline"), call["backend_config"]
        mentions(real, "self.async_engine = ", "def session(self)", "def close(self)")
        mentions(real, "self.async_engine.start_loop(self.internal_thread.loop")
        mentions(find(core, "AsyncEngine", "__init__"), "self.session_len = ")
        note("start", model=call["model_path"], config=type(config).__name__, **vars(config))
        engine, loop, ready = AsyncEngine(), asyncio.new_event_loop(), threading.Event()
        engine.session_len = config.session_len or 512
        loop.call_soon(ready.set)
        threading.Thread(target=loop.run_forever, daemon=True).start()
        ready.wait()
        return SimpleNamespace(
            async_engine=engine,
            internal_thread=SimpleNamespace(loop=loop),
            session=object,
            close=lambda: note("close"),
        )

    return configs | {"pipeline": pipeline}
