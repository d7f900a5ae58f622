"""A model's files on the Hub. A failed request never passes for a missing file."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from strop.console import say

_CONFIGS = "config.json", "adapter_config.json"


class Repository:
    def __init__(self, name: str) -> None:
        from huggingface_hub import is_offline_mode, model_info

        self.name, self.commit = name, None
        self._files: set[str] = set()  # if the Hub lists them, which spares a request for each
        self._is_offline = is_offline_mode()
        self._was_cached = any(map(self._cached, _CONFIGS))
        with suppress(Exception):  # the kinds depend on the Hub's HTTP client
            info = model_info(name, timeout=10)
            self.commit, self._files = info.sha, {file.rfilename for file in info.siblings or ()}

    def find(self, file: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        if path := self._cached(file):
            return path
        # Not by commit, or the cache would not know which one to use when offline.
        return Path(hf_hub_download(self.name, file)) if self._has(file) else None

    def _cached(self, file: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.name, file, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    def _has(self, file: str) -> bool:
        from huggingface_hub import file_exists

        if self._files or self._is_offline:
            return file in self._files
        try:
            return file_exists(self.name, file)
        except Exception:
            if not self._was_cached:
                raise
        _note_offline(self.name)
        self._is_offline = True
        return False


repository = cache(Repository)


@cache
def _note_offline(name: str) -> None:
    say(f"The Hub does not answer, so {name} is read from the cache. HF_HUB_OFFLINE=1 is quicker.")
