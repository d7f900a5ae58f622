import inspect
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.server_args import ServerArgs

from strop.drivers import Ask, Draw, Driver, check_names
from strop.errors import StropError

SAME_NAMES = """
    temperature top_p min_p repetition_penalty presence_penalty frequency_penalty max_new_tokens
    min_new_tokens ignore_eos regex
"""


class SglangDriver(Driver):
    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        check_names(arguments, inspect.signature(ServerArgs).parameters)
        self.engine = Engine(**arguments)
        self.longest = self.engine.get_server_info()["max_req_input_len"]

    def close(self) -> None:
        self.engine.shutdown()

    async def generate(self, ask: Ask) -> AsyncIterator[list[Draw]]:
        options, rid = ask["options"], uuid.uuid4().hex  # it aborts all ids with a given start
        params = {name: options[name] for name in SAME_NAMES.split()} | {
            "top_k": options["top_k"] or -1,
            "stop_token_ids": ask["stop_ids"],
            "logit_bias": options["logit_bias"] or None,
            "ebnf": options["grammar"],  # llguidance takes Lark for that too
            "sampling_seed": options["seed"],
        }
        outputs = await self.engine.async_generate(
            input_ids=ask["prompt_ids"],
            sampling_params=params,
            return_logprob=True,
            top_logprobs_num=options["top_logprobs"],
            stream=True,
            rid=rid,
        )
        finish, sent = None, 0
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    info = output["meta_info"]
                    if (finish := info["finish_reason"]) and finish["type"] == "abort":
                        raise StropError(finish["message"])
                    draws = _draws(info, sent, options["top_logprobs"])
                    sent += len(draws)
                    yield draws
        finally:
            if not finish:
                self.engine.tokenizer_manager.abort_request(rid)

    async def pool(self, ids: list[int], **_: Any) -> list[float]:
        return (await self.engine.async_encode(input_ids=ids))["embedding"]


start = SglangDriver


def _draws(info: dict[str, Any], sent: int, lists_others: bool) -> list[Draw]:
    """Each output holds all places so far, as (log-prob, token, text)."""
    draws = []
    for place in range(sent, len(drawn := info["output_token_logprobs"])):
        others = info["output_top_logprobs"][place] if lists_others else []
        likeliest = [(token, logprob) for logprob, token, _ in others]
        draws.append(Draw(drawn[place][1], drawn[place][0], None, likeliest))
    return draws
