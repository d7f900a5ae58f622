"""The forms of a model that some workloads start from. Each is made once, and is not timed."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from environments import QUIET, ROOT
from workloads import GPT2, LORA_RANK

PLAIN_CHAT = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '\\n' }}{% endif %}"
)


def model_for(name: str, contestant: str, kind: str) -> str:
    if contestant == "llama_cpp":
        return str(next(_made(name, "gguf", _export).glob("*.gguf")))
    if kind == "export":
        return str(_made(name, "adapter", _add_adapter))
    return str(_made(name, "chat", _add_template)) if name == GPT2 else name


def _made(name: str, form: str, make: Callable[[str, Path], None]) -> Path:
    folder = ROOT / "models" / f"{Path(name).name}-{form}"
    if not folder.exists():
        os.environ.update(QUIET)
        make(name, folder)
    return folder


def _export(name: str, folder: Path) -> None:
    flags = "--model", name, "--output_dir", folder, "--format", "gguf", "--gguf_type", "q8_0"
    subprocess.run([sys.executable, "-m", "strop", "export", *flags], check=True)


def _add_adapter(name: str, folder: Path) -> None:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    config = LoraConfig(r=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
    for parameter_name, parameter in model.named_parameters():
        if "lora_B" in parameter_name:
            parameter.data.normal_(std=0.02)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def _add_template(name: str, folder: Path) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(name).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name, chat_template=PLAIN_CHAT).save_pretrained(folder)
