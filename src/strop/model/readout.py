from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from strop.model.head import Head, Targets


@dataclass
class Readout:
    """What the model says before each loss token, sample after sample. Each is computed if read."""

    hidden: Tensor  # for each of the targets
    targets: Targets
    which: Tensor  # the target that each loss token is
    head: Head
    stop_ids: list[int]
    score_head: Any
    is_filler: bool = False  # it only keeps this rank in step with others, and must not count

    @cached_property
    def logprobs(self) -> Tensor:
        return self.head.logprobs(self.hidden, self.targets, self.stop_ids)[self.which]

    @cached_property
    def scores(self) -> Tensor:
        """[loss tokens, labels]"""
        return self.score_head(self.hidden.float())[self.which]

    @cached_property
    def is_likeliest(self) -> Tensor:
        with torch.no_grad():
            chunks = self.hidden.split(self.head.chunk_rows)
            likeliest = torch.cat([self.head.logits(chunk).argmax(-1) for chunk in chunks])
        return (likeliest == torch.from_numpy(self.targets.token_ids).to(likeliest))[self.which]
