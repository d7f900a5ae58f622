"""Who holds which page of the KV cache, and which pages can be reused for which prefix."""

import hashlib
from array import array
from collections import OrderedDict

from strop.engine.sequence import Sequence
from strop.kernels.layouts import PAGE, pages_for


class PagePool:
    def __init__(self, capacity: int, virtual: int = 0) -> None:
        """In the cache, each sequence starts with the `virtual` tokens of a learned prefix."""
        self.capacity, self.virtual = capacity, virtual
        self._users = [0] * capacity
        self._blank = list(reversed(range(capacity)))  # a stack, so warm memory is reused first
        self._idle: OrderedDict[int, None] = (
            OrderedDict()
        )  # no users, but still cached; oldest first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def length(self, sequence: Sequence) -> int:
        return self.virtual + len(sequence.token_ids) + (sequence.awaited is not None)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Starts a sequence on cached pages. Its last token is left out: it must give logits."""
        for key in _keys(sequence, (self.length(sequence) - 1) // PAGE, self.virtual):
            if key not in self._page_of:
                break
            self._hold(sequence, self._page_of[key])
        sequence.computed, sequence.offered = len(sequence.pages) * PAGE, len(sequence.pages)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Gives a sequence room for `tokens` in all, or changes nothing if there is none."""
        missing = pages_for(tokens) - len(sequence.pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            if self._blank:
                page = self._blank.pop()
            else:
                page = next(iter(self._idle))
                del self._page_of[self._key_of.pop(page)]
            self._hold(sequence, page)
        return True

    def share_full_pages(self, source: Sequence, target: Sequence) -> None:
        for page in source.pages[: source.computed // PAGE]:
            self._hold(target, page)
        target.offered = len(target.pages)

    def publish(self, sequence: Sequence, end: int) -> None:
        """Offers for reuse the pages that computing up to `end` fills with known tokens."""
        full = min(end, self.virtual + len(sequence.token_ids)) // PAGE
        if full > (first := sequence.offered):
            keys, sequence.offered = _keys(sequence, full, self.virtual), full
            for key, page in zip(keys[first:], sequence.pages[first:], strict=False):
                if key not in self._page_of:
                    self._page_of[key], self._key_of[page] = page, key

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.pages):  # so that a prefix is evicted from its end
            self._users[page] -= 1
            if self._users[page] == 0 and page in self._key_of:
                self._idle[page] = None
            elif self._users[page] == 0:
                self._blank.append(page)
        sequence.pages, sequence.awaited = [], None
        sequence.computed = sequence.drafted = sequence.offered = 0

    def _hold(self, sequence: Sequence, page: int) -> None:
        self._users[page] += 1
        self._idle.pop(page, None)
        sequence.pages.append(page)


def cached_tokens(sequence: Sequence, start: int, end: int, virtual: int) -> list[int]:
    """The tokens at these places in the cache. A 0 stands in for each virtual one."""
    own = sequence.token_ids[max(start - virtual, 0) : max(end - virtual, 0)]
    return [0] * (end - start - len(own)) + own


def _keys(sequence: Sequence, count: int, virtual: int) -> list[bytes]:
    """A key for each of the first pages, which stands for all tokens up to that page's end."""
    keys = sequence.page_keys
    for page in range(len(keys), count):
        tokens = array(
            "i", cached_tokens(sequence, page * PAGE, (page + 1) * PAGE, virtual)
        ).tobytes()
        keys.append(hashlib.blake2b((keys[-1] if keys else b"") + tokens, digest_size=16).digest())
    return keys[:count]
