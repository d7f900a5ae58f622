import dataclasses
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from lmdeploy import (
    GenerationConfig,
    PytorchEngineConfig,
    TurbomindEngineConfig,
    VisionConfig,
    pipeline,
)

from strop.drivers import Ask, Draw, Driver, check_names

SAME_NAMES = "top_p min_p repetition_penalty max_new_tokens min_new_tokens ignore_eos"


class LmdeployDriver(Driver):
    def __init__(
        self, model: str, arguments: dict[str, Any], trust: bool, vision_batch_size: int | None
    ) -> None:
        """LMDeploy turns TurboMind's config into PyTorch's, for a model that needs that engine."""
        is_native = arguments.keys() <= _fields(TurbomindEngineConfig)
        kind = TurbomindEngineConfig if is_native else PytorchEngineConfig
        check_names(arguments, _fields(kind))
        extra = {"vision_config": VisionConfig(vision_batch_size)} if vision_batch_size else {}
        self.pipeline = pipeline(
            model, backend_config=kind(**arguments), trust_remote_code=trust, **extra
        )
        self.engine, self.loop = self.pipeline.async_engine, self.pipeline.internal_thread.loop
        self.longest = self.engine.session_len

    def close(self) -> None:
        self.pipeline.close()

    async def generate(self, ask: Ask) -> AsyncIterator[list[Draw]]:
        """The pipeline itself takes no token ids."""
        request = await self.engine.preprocess(
            messages=None,
            session_id=self.pipeline.session(),
            gen_config=_config(ask),
            input_ids=ask["prompt_ids"],
        )
        async with aclosing(self.engine.generate(request, stream_response=True)) as outputs:
            async for output in outputs:
                yield [Draw(token) for token in output.token_ids or []]


start = LmdeployDriver


def _fields(config: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config)}


def _config(ask: Ask) -> Any:
    options, form = ask["options"], None
    if options["json_schema"] is not None:
        schema = {"name": "answer", "schema": options["json_schema"]}
        form = {"type": "json_schema", "json_schema": schema}
    elif options["regex"] is not None:
        form = {"type": "regex_schema", "regex_schema": options["regex"]}
    return GenerationConfig(
        **{name: options[name] for name in SAME_NAMES.split()},
        do_sample=True,  # without it, the repetition penalty is dropped
        temperature=options["temperature"] or 1.0,
        top_k=max(options["top_k"], 0) if options["temperature"] else 1,
        random_seed=options["seed"],
        stop_token_ids=ask["stop_ids"],
        include_stop_str_in_output=True,  # or the EOS token is left out
        response_format=form,
    )
