"""Which adapters vLLM applies exactly as PEFT does."""

import re
from typing import Any

from safetensors import safe_open

from strop.runs.source import adapter_weights, loading

RANKS = 1, 8, 16, 32, 64, 128, 256, 320, 512  # the sizes that vLLM makes room for
_FEATURES = """
    use_dora modules_to_save trainable_token_indices target_parameters lora_bias layer_replication
    alora_invocation_tokens use_qalora use_bdlora arrow_config fan_in_fan_out
"""
_PROJECTION = re.compile(r"(.*\.)?(q|k|v|o|qkv|gate|up|down|gate_up)_proj")


def rank_of(config: dict[str, Any]) -> int:
    return max([config.get("r") or 1, *(config.get("rank_pattern") or {}).values()])


def room_for(rank: int) -> int:
    return min(size for size in RANKS if size >= rank)


def obstacle_in(config: dict[str, Any]) -> str | None:
    """What keeps vLLM from applying an adapter, as far as its config tells."""
    if config.get("peft_type") != "LORA":
        return f"peft_type {config.get('peft_type')}"
    if features := [name for name in _FEATURES.split() if config.get(name)]:
        return features[0]
    for name, plain in ("bias", ["none"]), ("init_lora_weights", [True, False, "gaussian"]):
        if config.get(name, plain[0]) not in plain:
            return f"{name} {config[name]}"
    if rank_of(config) > RANKS[-1]:
        return f"a rank above {RANKS[-1]}"
    targets = config.get("target_modules")
    odd = [t for t in targets if not _PROJECTION.fullmatch(t)] if isinstance(targets, list) else []
    return f"the target {odd[0]}" if odd else None


def left_out(adapter: str, adaptable: list[str], outline: Any) -> str | None:
    """A tensor that vLLM has no place for, or would not miss. `outline` is the model, unloaded."""
    from peft import PeftConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    with loading(adapter), safe_open(path := adapter_weights(adapter), "pt") as file:
        config = PeftConfig.from_pretrained(str(path.parent))
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    layers = set(adaptable)
    for name, layer in outline.named_modules():
        if name in layers and check_target_module_exists(config, name):
            for factor, axis in ("A", 1), ("B", 0):
                shape = shapes.pop(key := f"base_model.model.{name}.lora_{factor}.weight", ())
                if len(shape) != 2 or shape[axis] != layer.weight.shape[axis]:
                    return f"the tensor {key}"
    return f"the tensor {min(shapes)}" if shapes else None
