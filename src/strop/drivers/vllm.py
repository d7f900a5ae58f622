import asyncio
import dataclasses
import heapq
import inspect
import itertools
import math
from collections.abc import AsyncIterator
from contextlib import aclosing
from operator import itemgetter
from typing import Any

from vllm import AsyncEngineArgs, AsyncLLMEngine, LLMEngine, PoolingParams, SamplingParams
from vllm.config import PoolerConfig, StructuredOutputsConfig
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from strop.drivers import Ask, Draw, Driver, check_names
from strop.drivers.vllm_stepping import SteppedEngine
from strop.errors import StropError

SAME_NAMES = """
    temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty seed
"""
NESTED = {"pooler_config": PoolerConfig, "structured_outputs_config": StructuredOutputsConfig}
FIRST_WIDTH, ROOM_FOR_TIES = 128, 16  # log-probs to list, in order to count the kept tokens


class VllmDriver(Driver):
    def __init__(self, arguments: dict[str, Any], is_async: bool, device: str) -> None:
        super().__init__()
        check_names(arguments, (field.name for field in dataclasses.fields(AsyncEngineArgs)))
        if (built_for := current_platform.device_type) != device:
            raise StropError(f"the device is {device}, and it runs on {built_for or 'a GPU'}.")
        for name, kind in NESTED.items():
            if name in arguments:
                arguments[name] = kind(**arguments[name])
        parsed = AsyncEngineArgs(**arguments)
        self.engine: Any = (AsyncLLMEngine if is_async else LLMEngine).from_engine_args(parsed)
        self.engine = self.engine if is_async else SteppedEngine(self.engine)
        self.longest = self.engine.model_config.max_model_len
        self._vocabulary: int = self.engine.model_config.get_vocab_size()
        self._numbers = itertools.count(1)
        self._adapters: dict[int, Any] = {}

    async def watch(self) -> None:
        if isinstance(self.engine, SteppedEngine):
            await self.engine.run()
        while not self.engine.errored:
            await asyncio.sleep(1)
        raise self.engine.dead_error

    def close(self) -> None:
        if not isinstance(self.engine, SteppedEngine):
            self.engine.shutdown()

    async def generate(self, ask: Ask, adapter: int = 0) -> AsyncIterator[list[Draw]]:
        """`return_sampling_mask` needs top_k in every request, and a GPU. So the kept tokens are
        counted among listed log-probs, where the others are at minus infinity."""
        options, ids = ask["options"], list(ask["prompt_ids"])
        width = self._first_width(options) if ask["counts_kept"] else 0
        listed = min(max(width, options["top_logprobs"]), self._vocabulary)
        async with aclosing(self._outputs(ids, _params(ask, listed), adapter)) as outputs:
            async for output in outputs:
                draws = []
                for token, place in _places(output):
                    kept = await self._count(ask, ids, place, adapter) if width else None
                    best = heapq.nlargest(options["top_logprobs"], place.items(), itemgetter(1))
                    finite = [pair for pair in best if pair[1] > -math.inf]
                    draws.append(Draw(token, place[token], kept, finite))
                    ids = [*ids, token] if width else ids
                yield draws

    async def token_logprobs(self, ids: list[int], tokens: list[int], adapter: int) -> list[float]:
        params = SamplingParams(
            max_tokens=1, temperature=0, logprob_token_ids=tokens, detokenize=False
        )
        (found,) = (await self._last(ids, params, adapter)).outputs[0].logprobs
        return [found[token].logprob for token in tokens]

    async def pool(self, ids: list[int], task: str, second_text: int | None) -> list[float]:
        """`second_text` is where a pair's second text starts, for models with token types."""
        extra = None if second_text is None else {"compressed_token_type_ids": second_text}
        params = PoolingParams(task=task, use_activation=False, extra_kwargs=extra)
        return (await self._last(ids, params, 0)).outputs.data.float().tolist()

    async def adaptable_layers(self, layers: list[str]) -> list[str]:
        found = await self._call("collective_rpc", "strop_adaptable_layers", args=(layers,))
        return [name for of_worker in found for name in of_worker]

    async def add_adapter(self, path: str) -> int:
        """Its name is part of the prefix cache's keys, and is never used again."""
        number = next(self._numbers)
        self._adapters[number] = LoRARequest(str(number), number, path)
        await self._call("add_lora", self._adapters[number])
        return number

    async def remove_adapter(self, number: int) -> None:
        del self._adapters[number]
        await self._call("remove_lora", number)

    async def reload(self, path: str) -> None:
        await self._call("collective_rpc", "reload_weights", kwargs={"weights_path": path})
        if current_platform.is_cpu():
            await self._call("collective_rpc", "strop_repack_head")

    async def forget_prefixes(self) -> None:
        await self._call("reset_prefix_cache", reset_running_requests=True)

    async def sleep(self, level: int) -> None:
        await self._call("sleep", level)

    async def wake(self) -> None:
        await self._call("wake_up")

    def _first_width(self, options: dict[str, Any]) -> int:
        if not _can_be_repeated(options):
            return self._vocabulary
        return options["top_k"] + ROOM_FOR_TIES if options["top_k"] > 0 else FIRST_WIDTH

    async def _count(self, ask: Ask, ids: list[int], place: dict[int, float], adapter: int) -> int:
        """A place whose list ends before the cut is computed again, with a longer one."""
        is_short = len(ids) - len(ask["prompt_ids"]) < ask["options"]["min_new_tokens"]
        one_token = ask["options"] | {"max_new_tokens": 1, "min_new_tokens": int(is_short)}
        while (kept := sum(map(math.isfinite, place.values()))) == len(place) < self._vocabulary:
            params = _params(ask | {"options": one_token}, min(32 * kept, self._vocabulary))
            ((_, place),) = _places(await self._last(ids, params, adapter))
        return kept

    def _outputs(self, ids: list[int], params: Any, adapter: int) -> Any:
        run = self.engine.encode if isinstance(params, PoolingParams) else self.engine.generate
        lora = self._adapters[adapter] if adapter else None
        return run(tokens_input(ids), params, str(next(self._numbers)), lora_request=lora)

    async def _last(self, ids: list[int], params: Any, adapter: int) -> Any:
        return [output async for output in self._outputs(ids, params, adapter)][-1]

    async def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        result = getattr(self.engine, method)(*arguments, **keywords)
        return await result if inspect.isawaitable(result) else result


start = VllmDriver


def _can_be_repeated(options: dict[str, Any]) -> bool:
    """Whether a place has the same distribution when all before it is given as the prompt."""
    names = "presence_penalty", "frequency_penalty", "regex", "grammar"
    return not any(options[name] for name in names)


def _params(ask: Ask, logprobs: int) -> Any:
    options = ask["options"]
    form = {name: options[name] for name in ("regex", "grammar") if options[name] is not None}
    return SamplingParams(
        **{name: options[name] for name in SAME_NAMES.split()},
        max_tokens=options["max_new_tokens"],
        min_tokens=options["min_new_tokens"],
        logit_bias={int(token): bias for token, bias in options["logit_bias"].items()} or None,
        structured_outputs=StructuredOutputsParams(**form) if form else None,
        stop_token_ids=ask["stop_ids"],
        ignore_eos=not form,  # only `stop_ids` end it
        logprobs=logprobs,
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _places(output: Any) -> list[tuple[int, dict[int, float]]]:
    """Each drawn token, with the log-probs of it and of the likeliest."""
    tokens, flat = output.outputs[0].token_ids, output.outputs[0].logprobs
    spans = map(slice, flat.start_indices, flat.end_indices) if tokens else ()
    places = (dict(zip(flat.token_ids[s], flat.logprobs[s], strict=True)) for s in spans)
    return list(zip(tokens, places, strict=True))
