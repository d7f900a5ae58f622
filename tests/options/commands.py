"""Parses a command as `strop` does, without running it."""

import shlex
from pathlib import Path

from strop.cli import COMMANDS
from strop.cli.parser import parse_command
from strop.options import parse_options

NATIVE = "--model m --dataset a.jsonl "
SWIFT = NATIVE + "--train_type lora "
GRPO = NATIVE + "--rlhf_type grpo --reward_funcs accuracy "
LLAMA_FACTORY = """\
model_name_or_path: owner/base
stage: sft
do_train: true
finetuning_type: lora
lora_target: all
dataset: greetings, sums
template: chatml
cutoff_len: 512
per_device_train_batch_size: 2
gradient_accumulation_steps: 3
bf16: true
logging_steps: 1
resume_from_checkpoint: null
"""


def parsed(flags="", config=None, command="train"):
    arguments = shlex.split(flags)
    if config is not None:
        Path("config.yaml").write_bytes(config.encode())
        arguments.insert(0, "config.yaml")
    call = parse_command(COMMANDS, [command, *arguments])
    return parse_options(COMMANDS[command].schema, call.options, call.config)


def picked(options, names):
    return {name: getattr(options, name) for name in names}
