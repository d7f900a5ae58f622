"""Keys whose meaning depends on other keys."""

import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path

from strop.errors import StropError
from strop.options.foreign.engines import choose_engine
from strop.options.foreign.names import NATIVE
from strop.options.foreign.settings import Level, Setting, Settings, as_list, count, plain, truth
from strop.options.foreign.tools import LLAMA_FACTORY, SWIFT, Tool
from strop.options.scaling import launched_size

_SWIFT_REWARDS = "accuracy format cosine repetition soft_overlong math toolbench react_format"
_INTERLEAVING = {"interleave_under": "first_exhausted", "interleave_over": "all_exhausted"}


def combine(settings: Settings, tool: Tool | None) -> None:
    _losses(settings)
    _sharding(settings)
    _ranks(settings, tool)
    _batch_size(settings, tool)
    _truncation(settings, tool)
    _thinking(settings)
    _interleaving(settings)
    _loss_scale(settings)
    _plugins(settings)
    choose_engine(settings)
    if (resume := settings.get("resume")) and plain(resume.value) not in (True, False):
        raise StropError(
            f"{resume.key} should be true or false: a run goes on from the last checkpoint in "
            "its output_dir. To start a new run from a checkpoint, give that as the model."
        )
    if adapters := settings.get("adapter"):
        settings["adapter"] = _only_adapter(adapters)
    if (neat := _take(settings, "neat_packing")) and truth(neat):
        _overrule(settings, "packing", neat)
    if settings.value("stage") == "grpo" and (shuffle := _take(settings, "dataset_shuffle")):
        settings.put("shuffle", shuffle)  # in other stages, ms-swift's loader shuffles again
    if tool is SWIFT and str(settings.value("system")).endswith(".txt"):
        settings["system"] = settings["system"].giving(_read(settings["system"]))
    elif tool is SWIFT and isinstance(system := settings.value("system"), str):
        settings["system"] = settings["system"].giving(system.replace("\\n", "\n"))


def _take(settings: Settings, name: str) -> Setting | None:
    return None if name in NATIVE else settings.pop(name, None)


def _overrule(settings: Settings, name: str, setting: Setting) -> None:
    """For pairs of keys that LLaMA-Factory's form writes together, where one of them wins."""
    if name not in settings or settings[name].level <= setting.level:
        settings[name] = setting


def _losses(settings: Settings) -> None:
    """Others make a stage, or a further key, of what is a loss here."""
    if settings.value("stage") in ("orpo", "simpo"):
        settings.put("loss_type", settings["stage"])
        settings["stage"] = settings["stage"].giving("dpo")
    is_per_token = settings.value("importance_sampling_level") != "sequence"
    if not is_per_token and settings.value("loss_type", "grpo") == "grpo":
        settings["loss_type"] = settings.pop("importance_sampling_level").giving("gspo")


def _read(setting: Setting) -> str:
    try:
        return Path(setting.value).expanduser().read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise StropError(f"{setting.key}: can't read {setting.value}: {error.strerror}.") from None


def _sharding(settings: Settings) -> None:
    """ZeRO's third stage is what FSDP does. Its lower ones only change memory use."""
    if (fsdp := settings.get("fsdp")) and plain(fsdp.value) not in (True, False, None):
        settings["fsdp"] = fsdp.giving(bool(fsdp.value) and "no_shard" not in str(fsdp.value))
    for name in "deepspeed", "ds_stage":
        if re.search(r"^3$|z(ero)?_?3", str(settings.value(name)).rpartition("/")[2]):
            settings.setdefault("fsdp", settings.pop(name).giving(True))


def _ranks(settings: Settings, tool: Tool | None) -> None:
    if tool and os.environ.get("NNODES", "1") != "1" and not launched_size():
        raise StropError("NNODES is set, but each node would train alone. Start with torchrun.")
    if tool and (started := os.environ.get("NPROC_PER_NODE")):  # how both tools start ranks
        settings.setdefault("nproc", Setting(started, "NPROC_PER_NODE", Level.DEFAULT))


def _batch_size(settings: Settings, tool: Tool | None) -> None:
    per_device = _take(settings, "per_device_train_batch_size")
    accumulation = _take(settings, "gradient_accumulation_steps")
    parts = [part for part in (per_device, accumulation) if part]
    level = max((part.level for part in parts), default=Level.DEFAULT)
    given, grpo = settings.get("batch_size"), settings.value("stage") == "grpo"
    if (given and given.level > level) or (not parts and (grpo or not tool)):
        return
    if per_device:
        rows = count(per_device)
    elif tool and not (given and given.level == level):
        rows = tool.per_device_batch_size
    elif given and accumulation and count(accumulation) == 1:
        return
    else:
        raise StropError(
            "gradient_accumulation_steps multiplies per_device_train_batch_size. Give both, or "
            "only batch_size, which is all the rows of an optimizer step."
        )
    rows *= launched_size() or (count(settings["nproc"]) if "nproc" in settings else 1)
    if accumulation:
        rows *= count(accumulation)
    elif tool and not grpo:
        rows *= math.ceil(tool.rows_per_step / rows)
    key = " x ".join(part.key for part in parts) or "batch_size"
    if grpo:  # other tools count completions
        group = settings.get("num_generations")
        size = count(group) if group else 8
        if rows % size:
            raise StropError(
                f"{key} is {rows} completions, which num_generations {size} does not divide. "
                "Change one of them, or give batch_size, which counts prompts."
            )
        rows //= size
    settings.put("batch_size", Setting(rows, key, level))


def _truncation(settings: Settings, tool: Tool | None) -> None:
    if settings.value("stage") in ("ppo", "grpo"):  # a prompt needs its end
        return
    length = settings.get("max_length")
    if length and length.key == "cutoff_len":
        chosen = settings.get("truncation_strategy")
        if not chosen or chosen.level < length.level:
            settings["truncation_strategy"] = length.giving("balanced")
    elif tool is LLAMA_FACTORY:
        settings.put("truncation_strategy", Setting("balanced", "cutoff_len", Level.DEFAULT))


def _thinking(settings: Settings) -> None:
    template = settings.get("template")
    if template and str(template.value).endswith("_nothink"):
        _overrule(settings, "enable_thinking", template.giving(False))
    if not (thinking := _take(settings, "enable_thinking")):
        return
    given = settings.get("chat_template_kwargs", thinking.giving({}))
    variables = given.value
    with suppress(TypeError, ValueError):
        variables = json.loads(variables)
    if isinstance(variables, dict):  # otherwise the schema says what is wrong
        merged = Settings({name: given.giving(value) for name, value in variables.items()})
        merged.put("enable_thinking", thinking.giving(truth(thinking)))
        settings["chat_template_kwargs"] = given.giving({n: merged.value(n) for n in merged})


def _interleaving(settings: Settings) -> None:
    strategy = _INTERLEAVING.get(str(settings.value("mix_strategy")))
    if strategy and (mix := _take(settings, "mix_strategy")):
        settings.put("stopping_strategy", mix.giving(strategy))
        equal = [1] * len(as_list(settings.value("dataset")))
        settings.setdefault("dataset_weights", mix.giving(equal))


def _loss_scale(settings: Settings) -> None:
    scale, stage = plain(settings.value("loss_scale")), settings.value("stage", "sft")
    if scale == ("all" if stage == "pt" else "last_round") and stage != "sft":
        _take(settings, "loss_scale")  # what these stages do anyway
    elif scale in ("all", "last_round") and (setting := _take(settings, "loss_scale")):
        settings.put("train_on_prompt" if scale == "all" else "mask_history", setting.giving(True))


def _plugins(settings: Settings) -> None:
    """Rewards that ms-swift's plugins register become `file.py:name`. No plugin runs here."""
    rewards = settings.get("reward_funcs")
    if not rewards or not (plugins := _take(settings, "external_plugins")):
        return
    sources = {str(file): _read(plugins.giving(file)) for file in as_list(plugins.value)}
    specs = []
    for spec in as_list(rewards.value):
        file = _plugin_of(spec, sources) if isinstance(spec, str) and ":" not in spec else None
        specs.append(f"{file}:{spec}" if file else spec)
    settings["reward_funcs"] = rewards.giving(specs)
    used = {spec.rpartition(":")[0] for spec in specs if isinstance(spec, str)}
    if unused := [file for file in sources if file not in used]:
        settings["external_plugins"] = plugins.giving(unused)  # they may do anything: refused


def _plugin_of(reward: str, sources: dict[str, str]) -> str | None:
    registration = re.compile(rf"""orms\[\s*["']{re.escape(reward)}["']\s*\]\s*=""")
    files = [file for file, source in sources.items() if registration.search(source)]
    if not files and reward not in _SWIFT_REWARDS.split():
        files = [file for file, source in sources.items() if reward in source] or list(sources)
    return files[-1] if files else None


def _only_adapter(setting: Setting) -> Setting:
    adapters = as_list(setting.value)
    if len(adapters) > 1:
        raise StropError(
            f"{setting.key} names {len(adapters)} adapters, and Strop loads one. "
            "Merge the earlier ones into the model."
        )
    return setting.giving(adapters[0] if adapters else None)
