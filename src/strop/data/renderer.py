"""Conversations to token ids and back. One renderer serves training, rollout and inference."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from strop.console import say
from strop.data.conversation import Conversation, Message
from strop.data.sample import Sample, make_sample
from strop.errors import StropError, first_line
from strop.options.data import TokenizerOptions
from strop.runs.folder import FORMAT_VERSION
from strop.runs.source import SETTINGS, Source, find_file, loading

UNLIMITED = 2**20  # the context of a model that states none
THINK = "<think>"
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


class Renderer:
    def __init__(self, source: Source, options: TokenizerOptions) -> None:
        trust = source.trust_remote_code
        with loading(source.name):
            config = AutoConfig.from_pretrained(source.base, trust_remote_code=trust)
            holder = source.holder("tokenizer_config.json")
            self.tokenizer = AutoTokenizer.from_pretrained(holder, trust_remote_code=trust)
            self.generation_config = _generation_config(source, config)
        if self.tokenizer.vocab_size <= len(self.tokenizer.all_special_ids):
            raise StropError(f"The model {source.name} has no tokenizer files.")
        if not self.tokenizer.chat_template:
            say("The model has no chat template: using plain 'User:' and 'Assistant:' lines.")
            self.tokenizer.chat_template = PLAIN_TEMPLATE
        saved = source.settings()
        self.system = saved.get("system") if options.system is None else options.system
        self.template_variables = saved.get("chat_template_kwargs", {}) | (
            options.chat_template_kwargs or {}
        )
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.context_length: int = limit or UNLIMITED
        listed = self.generation_config.eos_token_id
        eos_ids = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        eos_ids = [token for token in eos_ids if token is not None]
        probe = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Probe"}]
        self._closing = self._render(probe).rpartition("Probe")[2]  # what follows an answer
        self._end_of_turn = self._find_end_of_turn(eos_ids)
        self.ends_turns_with_eos = set(self._end_of_turn) <= set(eos_ids)
        self.stop_ids = list(dict.fromkeys([*eos_ids, *self._end_of_turn]))

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        return self._tokenize(self._render(messages, for_reply=True))

    def text_ids(self, text: str) -> list[int]:
        """Text as it is. It gets the tokenizer's BOS token only if it does not start with one."""
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return self.tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False)

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(
            token_ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def samples(self, conversation: Conversation) -> list[Sample]:
        """Each answer is trained after the very ids that would prompt it.

        Turns share a sample as long as the template only appends. Where it rewrites earlier turns,
        a new sample starts.
        """
        drafts: list[tuple[list[int], list[tuple[int, int]]]] = []
        for index in range(conversation.first_trained, len(conversation.messages)):
            if conversation.messages[index]["role"] == "assistant":
                token_ids, start, end = self._turn(conversation.messages[: index + 1])
                spans = []
                if drafts:
                    shared = drafts[-1][1][-1][1]
                    if shared <= start and token_ids[:shared] == drafts[-1][0][:shared]:
                        spans = drafts.pop()[1]
                drafts.append((token_ids, [*spans, (start, end)]))
        return [make_sample(conversation.row, *draft) for draft in drafts]

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        # Not `save_pretrained`: it refuses settings that published models do have.
        self.generation_config.eos_token_id = self.stop_ids
        self.generation_config._from_model_config = False
        self.generation_config.to_json_file(folder / "generation_config.json")
        settings = {
            "format_version": FORMAT_VERSION,
            "system": self.system,
            "chat_template_kwargs": self.template_variables,
        }
        (folder / SETTINGS).write_text(json.dumps(settings, indent=2, default=str))

    def _turn(self, messages: list[Message]) -> tuple[list[int], int, int]:
        """The ids of messages that end with an answer, and where that answer starts and ends."""
        prompt, whole = self._render(messages[:-1], for_reply=True), self._render(messages)
        answer, content = whole[len(prompt) :], messages[-1]["content"]
        if thinking := prompt.rstrip().endswith(THINK):
            content = content.lstrip().removeprefix(THINK).lstrip()
        if not whole.startswith(prompt) or "".join(content.split()) not in "".join(answer.split()):
            # The template shows a finished answer otherwise than the model has to write it.
            if thinking and "</think>" not in content:
                raise StropError(
                    f"the chat template opens {THINK}, which this answer does not close. Put the "
                    "reasoning and </think> first, or turn thinking off in chat_template_kwargs."
                )
            answer = content + self._closing
            whole = prompt + answer
        prompt_ids, token_ids = self._tokenize(prompt), self._tokenize(whole)
        start = len(prompt_ids)
        if token_ids[:start] != prompt_ids:  # a token straddles the boundary
            token_ids = prompt_ids + self._tokenize(answer)
        ends = [i + 1 for i in range(start, len(token_ids)) if token_ids[i] in self._end_of_turn]
        if not ends:
            token_ids += self.stop_ids[:1]
        return token_ids, start, max(ends, default=len(token_ids))

    def _find_end_of_turn(self, eos_ids: list[int]) -> list[int]:
        """The token with which the template closes an answer, if any. It need not be an EOS."""
        closing = self._tokenize(self._closing)
        added = self.tokenizer.added_tokens_decoder
        special = [token for token in closing if token in added and added[token].special]
        return ([token for token in closing if token in eos_ids] or special)[:1]

    def _render(self, messages: list[Message], for_reply: bool = False) -> str:
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=for_reply, **self.template_variables
            )
        except (TemplateError, TypeError) as error:
            raise StropError(f"the chat template refuses this: {first_line(error)}") from None

    def _tokenize(self, text: str) -> list[int]:
        """Rendered text already has its BOS token."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _generation_config(source: Source, config: Any) -> Any:
    holder = source.holder("generation_config.json")
    if find_file(holder, "generation_config.json"):
        return GenerationConfig.from_pretrained(holder)
    return GenerationConfig.from_model_config(config)
