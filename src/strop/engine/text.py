from weakref import WeakKeyDictionary

from strop.data.renderer import Renderer
from strop.data.templates.habits import QUESTION


class Vocabulary:
    """What each sequence needs to know of a tokenizer, and is slow to find out."""

    def __init__(self, renderer: Renderer) -> None:
        self.size: int = max(renderer.tokenizer.get_vocab().values()) + 1
        # SentencePiece drops the space that a text starts with, but not one that follows this.
        self.anchor: list[int] = renderer.tokenizer.encode("a", add_special_tokens=False)
        self._hidden = renderer.hidden_ids
        self._before_answer = renderer.prompt_ids([QUESTION])[-2:]

    def is_open(self, prompt_ids: list[int]) -> bool:
        """Whether a completion continues this prompt's text, instead of starting its own."""
        return prompt_ids[-1] not in self._hidden and prompt_ids[-2:] != self._before_answer


_VOCABULARIES = WeakKeyDictionary[Renderer, Vocabulary]()


def vocabulary_of(renderer: Renderer) -> Vocabulary:
    if renderer not in _VOCABULARIES:
        _VOCABULARIES[renderer] = Vocabulary(renderer)
    return _VOCABULARIES[renderer]


class TextStream:
    """Decodes tokens as they come, in whole characters, and watches for stop strings."""

    def __init__(self, renderer: Renderer, stop: list[str], continues: bool = False) -> None:
        """A text that `continues` another keeps its leading space."""
        self.renderer, self.stop = renderer, stop
        self.token_ids = list(vocabulary_of(renderer).anchor) if continues else []
        self.text = ""
        self._context, self._decoded = 0, len(self.token_ids)

    def update(self, final: bool, may_stop: bool) -> bool:
        """Extends `text` by the new tokens. If a stop string ends it, cuts it there and says so."""
        # A token's text depends on the one before it, so that one is decoded again.
        before = self.renderer.decode(self.token_ids[self._context : self._decoded])
        new = self.renderer.decode(self.token_ids[self._context :])[len(before) :]
        text, searched = self.text + new, len(self.text)
        found = [text.find(stop, max(searched - len(stop) + 1, 0)) for stop in self.stop]
        if may_stop and (starts := [start for start in found if start >= 0]):
            self.text = text[: min(starts)]
            return True
        if final or (new and not new.endswith("\ufffd")):
            self.text, self._context, self._decoded = text, self._decoded, len(self.token_ids)
        return False

    @property
    def settled(self) -> str:
        """The text without an ending that may yet become a stop string."""
        starts = (stop[:size] for stop in self.stop for size in range(1, len(stop)))
        held = max((len(start) for start in starts if self.text.endswith(start)), default=0)
        return self.text[: len(self.text) - held]
