from strop.data.renderer import Renderer


class TextStream:
    """Decodes tokens as they come, in whole characters, and watches for stop strings."""

    def __init__(self, renderer: Renderer, stop: list[str]) -> None:
        self.renderer, self.stop = renderer, stop
        self.token_ids: list[int] = []
        self.text = ""
        self._context = self._decoded = 0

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
