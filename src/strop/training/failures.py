"""Gives torch's errors a cause and a next step."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from strop.errors import NO_MEMORY, StropError, first_line
from strop.ranks import RankLostError, Ranks

_NO_PEER = re.compile(r"gloo.*(Connection (closed|reset)|Broken pipe)", re.DOTALL)


@contextmanager
def explained(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if NO_MEMORY.search(str(error)):
            sharing = "set fsdp" if ranks.size > 1 else "use more devices with nproc"
            raise StropError(
                "The device is out of memory. Lower micro_batch_tokens or kv_cache_tokens, set "
                f"gradient_checkpointing, or {sharing}. ({first_line(error):.200})"
            ) from error
        if ranks.size > 1 and _NO_PEER.search(str(error)):  # in FSDP's own collectives
            raise RankLostError.after(error) from None
        raise
