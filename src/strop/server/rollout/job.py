"""One request's completions, on one replica."""

from dataclasses import dataclass
from typing import Any

from strop.engine.sequence import Sequence


@dataclass
class Job:
    unfinished: dict[Sequence, tuple[int, int]]  # the number of its request, and its own
    sent: dict[Sequence, int] | None  # tokens so far, if they are streamed

    def progress(self, version: int) -> list[dict[str, Any]]:
        """What is new since the last call. `version` is that of the engine's weights."""
        samples = []
        for sequence, (request, index) in list(self.unfinished.items()):
            start = 0 if self.sent is None else self.sent.get(sequence, 0)
            ended = sequence.completion
            if not ended and (self.sent is None or len(sequence.logprobs) == start):
                continue
            samples.append(
                {
                    "request": request,
                    "sample": index,
                    "start": start,
                    "token_ids": sequence.token_ids[sequence.prompt_length + start :],
                    "logprobs": sequence.logprobs[start:],
                    "kept": sequence.kept[start:],
                    "top_logprobs": sequence.top_logprobs[start:],
                    "finish_reason": ended and ended.finish_reason,
                    "error": ended and ended.error,
                    "version": ended.weight_version if ended else version,
                }
            )
            if ended:
                del self.unfinished[sequence]
            elif self.sent is not None:
                self.sent[sequence] = len(sequence.logprobs)
        return samples
