"""vLLM's synchronous engine, with the `generate` and `encode` of its asynchronous one."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any


class SteppedEngine:
    def __init__(self, engine: Any) -> None:
        self._engine, self._has_work = engine, asyncio.Event()
        self._outputs: dict[str, asyncio.Queue[Any]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def run(self) -> None:
        while await self._has_work.wait():
            self._has_work.clear()
            while self._engine.has_unfinished_requests():
                for output in self._engine.step():
                    if queue := self._outputs.get(output.request_id):
                        queue.put_nowait(output)
                await asyncio.sleep(0)

    async def generate(
        self, prompt: Any, params: Any, request_id: str, lora_request: Any = None
    ) -> AsyncIterator[Any]:
        self._engine.add_request(request_id, prompt, params, lora_request=lora_request)
        self._outputs[request_id] = queue = asyncio.Queue[Any]()
        self._has_work.set()
        is_finished = False
        try:
            while not is_finished:
                output = await queue.get()
                is_finished = output.finished
                yield output
        finally:
            del self._outputs[request_id]
            if not is_finished:
                self._engine.abort_request([request_id])

    encode = generate
