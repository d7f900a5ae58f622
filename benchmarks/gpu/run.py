"""Times Strop on one GPU: beside TRL, and against the hardware's limits. It needs no network."""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing import get_context, set_forkserver_preload
from pathlib import Path

import torch
from shapes import LENGTHS, SHAPES, write_model
from transformers import AutoConfig, AutoModelForCausalLM
from trial import Figures, Trial, measure

PROMPT = 128
# Dense bf16 FLOP/s and bytes/s, from the makers' data sheets, by a part of the card's name.
LIMITS = {
    "H200": (989e12, 4.8e12),
    "H100 80GB HBM3": (989e12, 3.35e12),
    "A100-SXM4-80GB": (312e12, 2.039e12),
}
NO_CHECKPOINTS = {"gradient_checkpointing": False}
BY_LENGTH = {"train_sampling_strategy": "group_by_length"}  # for less padding
LIGER = {"use_liger_kernel": True}
CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"use_cuda_graph": True, "max_memory_percent": 0.1},
}
TRL_SETTINGS = {
    "sft": [
        {"rows": 16} | BY_LENGTH,
        *({"rows": rows} | BY_LENGTH | NO_CHECKPOINTS for rows in (4, 16)),
        {"rows": 16, "padding_free": True} | NO_CHECKPOINTS,
    ],
    "grpo": [
        {"rows": 4} | NO_CHECKPOINTS,
        {"rows": 8} | CONTINUOUS | NO_CHECKPOINTS,
    ],
}
# A measurement, and the shapes that it is made on.
PLAN = {
    "lora": ["Qwen2.5-0.5B", "Qwen3-1.7B", "Llama-3-8B"],
    "grpo": ["Qwen2.5-0.5B", "Qwen3-1.7B"],
    "full": ["Qwen3-1.7B"],
    "decode": ["Llama-3-8B"],
    "capped": ["Llama-3-8B"],
}


class Bench:
    """Each method is a measurement. It prints its lines, and says whether Strop ran."""

    def __init__(self, model: str, arguments: argparse.Namespace) -> None:
        self.shrink, self.limits = arguments.shrink, arguments.limits
        lengths = [max(length // self.shrink, 2) for length in LENGTHS]
        self.base = Trial("strop", "sft", model, arguments.device, PROMPT // self.shrink, lengths)
        self.config = AutoConfig.from_pretrained(model)
        with torch.device("meta"):
            network = AutoModelForCausalLM.from_config(self.config)
        self.weight_bytes = 2 * network.num_parameters()
        self.head_weights = network.lm_head.weight.numel()
        self.layer_weights = sum(weight.numel() for weight in network.model.layers.parameters())

    def lora(self) -> bool:
        return self._beside_trl(self.base)

    def grpo(self) -> bool:
        return self._beside_trl(replace(self.base, work="grpo"))

    def full(self) -> bool:
        length, config = 2048 // self.shrink, self.config
        trial = replace(self.base, prompt_length=1, lengths=[length - 1] * 32)
        if figures := self._measure(replace(trial, settings={"tuner_type": "full"})):
            # Causal attention counts half, and nothing that is computed twice counts twice.
            attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim
            flops = 6 * (self.layer_weights + self.head_weights + attention * length) * trial.tokens
            print(f"  MFU: {flops / figures.seconds / self.limits[0]:.1%}")
        return bool(figures)

    def decode(self) -> bool:
        length, config = max(256 // self.shrink, 16), self.config
        trial = replace(self.base, work="decode", lengths=[length] * 64)
        if figures := self._measure(trial):
            cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
            context = 64 * (trial.prompt_length + length // 2)  # on average, while it is timed
            read = 2 * (self.layer_weights + self.head_weights + cached * context)
            print(f"  Share of the memory bandwidth: {read / figures.seconds / self.limits[1]:.1%}")
        return bool(figures)

    def capped(self) -> bool:
        capped, prompt = (
            replace(self.base, cap_bytes=22 << 30, timed_steps=1),
            self.base.prompt_length,
        )
        sft = replace(capped, lengths=[4096 // self.shrink - prompt] * 4)
        grpo = replace(capped, work="grpo", lengths=[2048 // self.shrink] * 8)
        return all([self._measure(sft), self._measure(grpo)])

    def _beside_trl(self, trial: Trial) -> bool:
        ours = self._measure(trial)
        if not find_spec("trl"):
            print("  TRL is not installed.")
            return bool(ours)
        trial = replace(trial, tool="trl", timed_steps=1 if trial.work == "grpo" else 3)
        settings = TRL_SETTINGS[trial.work]
        if trial.device == "cuda" and find_spec("liger_kernel"):
            settings = settings + [one | LIGER for one in settings[1:]]
        peers = [replace(trial, settings=one) for one in settings]
        if ours and (best := min(filter(None, map(self._measure, peers)), default=None)):
            memory = (ours.peak_bytes - self.weight_bytes) / (best.peak_bytes - self.weight_bytes)
            print(
                f"  {best.seconds / ours.seconds:.2f}x TRL's fastest setting, "
                f"with {memory:.0%} of its peak memory above the weights"
            )
        return bool(ours)

    def _measure(self, trial: Trial) -> Figures | None:
        name = f"  {trial.tool} {trial.work} {trial.settings or ''}"
        try:
            with ProcessPoolExecutor(1, get_context("forkserver")) as process:
                figures = process.submit(measure, trial).result()
        except Exception as error:
            print(f"{name} failed: {error!r:.200}", flush=True)
            return None
        result = f"{name}: {figures.seconds:.4g} s a step, {figures.peak_bytes / 2**30:.1f} GiB"
        print(result, *figures.setbacks, sep="\n    ", flush=True)
        return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PLAN), default=list(PLAN))
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), help="instead of the usual")
    parser.add_argument("--limits", nargs=2, type=float, help="the card's FLOP/s and bytes/s")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides all lengths")
    arguments = parser.parse_args()
    card = torch.cuda.get_device_name() if arguments.device == "cuda" else arguments.device
    arguments.limits = arguments.limits or next((v for k, v in LIMITS.items() if k in card), None)
    if not arguments.limits:
        parser.error(f"give --limits for {card}")
    print(f"{card}, torch {torch.__version__}")
    return arguments


def main() -> int:
    arguments, failures = parse_arguments(), 0
    # Trials are forked after the slow imports, which must therefore leave CUDA alone.
    os.environ.update(HF_HUB_OFFLINE="1", PYTORCH_NVML_BASED_CUDA_CHECK="1", TQDM_DISABLE="1")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    peers = ["trl.trainer.sft_trainer", "trl.trainer.grpo_trainer"]
    starts_cuda = find_spec("bitsandbytes")  # which TRL imports if it can
    set_forkserver_preload(["strop.training", *([] if starts_cuda else peers)])
    for shape in SHAPES:
        if names := [name for name in arguments.only if shape in (arguments.shapes or PLAN[name])]:
            with tempfile.TemporaryDirectory() as folder:
                write_model(shape, Path(folder), arguments.device)
                if arguments.device == "cuda":
                    torch.cuda.empty_cache()
                for name in names:
                    print(f"{shape}, {name}", flush=True)
                    failures += not getattr(Bench(folder, arguments), name)()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
