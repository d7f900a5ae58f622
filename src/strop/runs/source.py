"""What `--model` points at: a hub name, a model folder, an adapter folder or a run folder."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.errors import StropError, first_line, suggestion
from strop.options.data import TokenizerOptions
from strop.paths import exists
from strop.runs.damage import damage_in
from strop.runs.folder import CHECKPOINTS, CONFIG, FINAL, STATUS, Run, check_format
from strop.runs.hub import repository

ADAPTER_WEIGHTS = "adapter_model.safetensors"
SETTINGS = "strop.json"  # beside the weights: how the model was prompted in training


@dataclass(frozen=True)
class Source:
    base: str
    adapter: str | None
    trust_remote_code: bool

    @property
    def name(self) -> str:
        return self.adapter or self.base

    def holder(self, file: str) -> str:
        """The adapter if it brings this file, and otherwise the base model."""
        return self.adapter if self.adapter and find_file(self.adapter, file) else self.base

    def config(self) -> Any:
        """The base model's."""
        from transformers import AutoConfig

        with loading(self.name):
            return AutoConfig.from_pretrained(self.base, trust_remote_code=self.trust_remote_code)

    def fingerprint(self) -> int:
        """Of blocks from all over the weight files, which is enough to tell two trainings apart."""
        configs = (
            find_file(self.base, "config.json"),
            self.adapter and find_file(self.adapter, "adapter_config.json"),
        )
        checksum = 0
        for path in (
            p for config in configs if config for p in sorted(config.parent.glob("*.safetensors"))
        ):
            with path.open("rb") as file:
                size = path.stat().st_size
                for start in range(0, size, max(size // 256, 4096)):
                    file.seek(start)
                    checksum = zlib.crc32(file.read(4096), checksum)
        return checksum

    def settings(self) -> dict[str, Any]:
        path = find_file(self.name, SETTINGS)
        with loading(self.name):
            settings = dict(json.loads(path.read_bytes())) if path else {}
        check_format(settings, self.name)
        return settings


def locate(options: TokenizerOptions) -> Source:
    repository.cache_clear()  # a model may have changed since the last job
    name = _folder_or_hub_name(options.model)
    base, adapter = _base_of(name), name
    if options.adapter:
        if base:
            raise StropError(f"The model {options.model} is an adapter itself, so it takes none.")
        base, adapter = name, _folder_or_hub_name(options.adapter)
        if not find_file(adapter, "adapter_config.json"):
            raise StropError(f"The adapter {options.adapter} has no adapter_config.json.")
    if base is None:
        return Source(name, None, options.trust_remote_code)
    return Source(_folder_or_hub_name(base), adapter, options.trust_remote_code)


def run_folder(model: str) -> Path | None:
    """The run that a model is, or is the final model or a checkpoint of."""
    path = Path(model).resolve()
    above = path.parent.parent if path.parent.name == CHECKPOINTS else path.parent
    folders = (path, above) if path.is_dir() else ()
    return next((f for f in folders if (f / STATUS).exists() and (f / CONFIG).exists()), None)


def run_of(source: Source) -> dict[str, Any]:
    """The options of the run that made this model, if it is still in the run's folder."""
    with loading(source.name):
        return dict(Run(folder).config) if (folder := run_folder(source.name)) else {}


def starting_model(source: Source) -> Source | None:
    """The model before tuning. For an adapter, it has the base that the adapter is now put on."""
    run = run_of(source)
    model, adapter = run.get("model"), run.get("adapter")
    if source.adapter:
        with suppress(StropError):  # the run's own base may be gone
            adapter = adapter or (model if model and _base_of(model) else None)
        model = source.base
    if not model:
        return None
    trust = source.trust_remote_code
    return locate(TokenizerOptions(model=model, adapter=adapter, trust_remote_code=trust))


def _base_of(name: str) -> str | None:
    """None if this is no adapter."""
    with loading(name):
        if not (config := find_file(name, "adapter_config.json")):
            return None
        if not (base := json.loads(config.read_bytes()).get("base_model_name_or_path")):
            raise StropError(f"{config} does not name the adapter's base model.")
    return base


def find_file(model: str, file: str) -> Path | None:
    if Path(model).is_dir():
        return Path(model, file) if Path(model, file).exists() else None
    with loading(model):
        return repository(model).find(file)


def adapter_weights(name: str) -> Path:
    """With its config beside it. PEFT gets that folder: given a hub name, it ignores the cache."""
    if not (weights := find_file(name, ADAPTER_WEIGHTS)):
        raise StropError(f"The adapter {name} has no {ADAPTER_WEIGHTS}.")
    find_file(name, "adapter_config.json")
    return weights


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns the many ways in which loading fails into one message."""
    try:
        yield
    except StropError:
        raise
    except Exception as error:
        cause = first_line(error)
        with suppress(OSError, LookupError, TypeError):
            cause = _damage_of(Path(name)) or _misspelling(Path(name)) + cause
        raise StropError(f"Can't load the model {name}: {cause}") from error


def _damage_of(folder: Path) -> str | None:
    """Libraries don't say which file they failed on. An adapter's may be one of its base's."""
    damage, config = damage_in(sorted(folder.glob("*"))), folder / "adapter_config.json"
    if not damage and config.exists():
        folder = Path(json.loads(config.read_bytes())["base_model_name_or_path"])
        damage = damage_in(sorted(folder.glob("*")))
    return damage and f"in {folder}, {damage}. Copy it again, or name another checkpoint."


def _misspelling(path: Path) -> str:
    """A name such as runs/sft is taken for the Hub's if no folder has it."""
    if path.exists() or not path.parent.is_dir():
        return ""
    nearest = suggestion(str(path), map(str, filter(Path.is_dir, path.parent.iterdir())))
    return f"there is no such folder.{nearest} On the Hub: " if nearest or path.parent.name else ""


def _folder_or_hub_name(model: str) -> str:
    path = Path(model)
    if exists(path / STATUS):
        if not (path / FINAL).is_dir():
            raise StropError(
                f"The run {model} has not finished. Name one of its checkpoints, or resume it."
            )
        path /= FINAL
    if path.is_dir():
        if not any((path / name).exists() for name in ("config.json", "adapter_config.json")):
            raise StropError(f"The folder {path} holds no config.json, so it is not a model.")
        return str(path.resolve())
    if path.exists() or path.is_absolute() or model.startswith(".") or model.count("/") > 1:
        raise StropError(f"There is no model folder at {model}.")
    return model
