"""Which chat template a model gets: its own, the user's, or a plain one."""

import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from strop.console import say
from strop.errors import StropError
from strop.limits import read_small
from strop.runs.source import loading

PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
JOINED = (
    "{% for message in messages %}{{ message.content }}"
    "{{ '\\n\\n' if message.role == 'system' }}{{ eos_token if message.role == 'assistant' }}"
    "{% endfor %}"
)
_CONTROL_TOKEN = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|<(?:start|end)_of_turn>")
_OPENING, _CLOSING = "{#- defaults #}\n", "{#- end of defaults #}\n"
_DEFAULTS = re.compile(f"{re.escape(_OPENING)}.*?\n{re.escape(_CLOSING)}", re.DOTALL)


def with_defaults(template: Any, lines: str) -> Any:
    """An export's template starts with lines that set its run's defaults. These replace them."""
    if isinstance(template, dict):
        return {name: with_defaults(text, lines) for name, text in template.items()}
    return template and (lines and _OPENING + lines + _CLOSING) + _DEFAULTS.sub("", template)


def install_template(tokenizer: Any, choice: str | None, adds_bos: bool) -> list[str]:
    """Returns the control tokens that a foreign template is written with."""
    if choice is None:
        if not tokenizer.chat_template:
            say("The model has no chat template: using plain 'User:' and 'Assistant:' lines.")
            tokenizer.chat_template = PLAIN
        return []
    if choice.lower() == "none":
        tokenizer.chat_template = "{{ bos_token }}" * adds_bos + JOINED
        return []
    path, specials = Path(choice), []
    if (path / "tokenizer_config.json").exists():
        with loading(choice):
            donor = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        template = donor.chat_template
        specials = [str(token) for token in donor.added_tokens_decoder.values() if token.special]
    else:
        template = _read(path / "chat_template.jinja" if path.is_dir() else path)
    if "messages" not in str(template) or "{%" not in str(template):
        raise StropError(f"{choice} holds no chat template: Jinja that goes through `messages`.")
    tokenizer.chat_template = template
    named = [token for token in specials if token in str(template)]
    return list(dict.fromkeys(named + _CONTROL_TOKEN.findall(str(template))))


def _read(path: Path) -> str:
    if path.suffix == ".json":
        raise StropError(
            f"chat_template should be a Jinja file or a folder, such as {path.parent}."
        )
    try:
        return read_small(path).decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise StropError(f"Can't read the chat template {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StropError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise StropError(f"Can't read the chat template {path}: {error}.") from None
