"""Conversations to token ids and back. One renderer serves training, rollout and inference."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from strop.console import say
from strop.data.conversation import Message, Tool
from strop.data.draft import Terminator
from strop.data.pieces import PieceTokenizer
from strop.data.templates.calls import starts_a_tag
from strop.data.templates.choice import install_template, with_defaults
from strop.data.templates.habits import ANSWER, QUESTION
from strop.data.templates.template import ChatTemplate
from strop.errors import StropError
from strop.options.data import DataOptions, TokenizerOptions
from strop.runs.folder import FORMAT_VERSION
from strop.runs.source import SETTINGS, Source, find_file, loading

UNLIMITED = 2**20  # the context of a model that states none


class Renderer:
    def __init__(
        self, source: Source, options: TokenizerOptions, date: datetime | None = None
    ) -> None:
        """`date` is what the chat template takes for now, in place of the clock."""
        trust = source.trust_remote_code
        with loading(source.name):
            config = source.config()
            holder = source.holder("tokenizer_config.json")
            self.tokenizer = AutoTokenizer.from_pretrained(holder, trust_remote_code=trust)
            self.generation_config = _generation_config(source, config)
        if self.tokenizer.vocab_size <= len(self.tokenizer.all_special_ids):
            raise StropError(f"The model {source.name} has no tokenizer files.")
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.context_length: int = limit or UNLIMITED
        self.adds_bos: bool = self.text_ids("a")[0] == self.tokenizer.bos_token_id

        if saved := source.settings():  # they hold an export's defaults, which options may change
            self.tokenizer.chat_template = with_defaults(self.tokenizer.chat_template, "")
        control_tokens = install_template(self.tokenizer, options.chat_template, self.adds_bos)
        self.new_ids: list[int] = []
        if isinstance(options, DataOptions):  # only training can give a new token meaning
            self._add_tokens(options.add_tokens, [*control_tokens, *options.add_special_tokens])
        self.labels: list[str] = saved.get("labels", [])  # a classifier's
        self.template = ChatTemplate(
            self.tokenizer,
            saved.get("system") if options.system is None else options.system,
            saved.get("chat_template_kwargs", {}) | (options.chat_template_kwargs or {}),
            date,
        )
        sample = self.template.render([QUESTION, ANSWER, QUESTION, ANSWER])
        texts = f"{sample}{self.tokenizer.chat_template}"
        added = self.tokenizer.added_tokens_decoder
        # Tags stay in decoded text even as special tokens: answers are parsed by them.
        self.hidden_ids = {i for i, t in added.items() if t.special and not starts_a_tag(t.content)}
        # The added tokens that the template is written with.
        self.marker_ids = [i for i, t in added.items() if t.content.strip() and t.content in texts]
        self.pieces = PieceTokenizer(self.tokenizer, self.marker_ids, sample)

        listed = self.generation_config.eos_token_id
        eos_ids = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        self.eos_ids: list[int] = [token for token in eos_ids if token is not None]
        self.answer_end, self.call_end = self._terminators()
        ends = [end.token for end in (self.answer_end, self.call_end) if end.token is not None]
        self.stop_ids = list(dict.fromkeys([*self.eos_ids, *ends]))

    def prompt_ids(
        self, messages: list[Message], tools: list[Tool] | None = None, **variables: Any
    ) -> list[int]:
        return self.pieces.encode([self.prompt_text(messages, tools, **variables)])[0].tolist()

    def prompt_text(
        self, messages: list[Message], tools: list[Tool] | None = None, **variables: Any
    ) -> str:
        prepared = self.template.prepare(messages, tools)
        variables |= {"tools": tools} if tools else {}
        return self.template.prompt(prepared, **variables)

    def text_ids(self, text: str) -> list[int]:
        """Text as it is. It gets the tokenizer's BOS token only if it does not start with one."""
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return self.tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False)

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        shown = token_ids if special else [t for t in token_ids if t not in self.hidden_ids]
        return self.tokenizer.decode(shown, clean_up_tokenization_spaces=False)

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        # Not `save_pretrained`: it refuses settings that published models do have.
        self.generation_config.eos_token_id = self.stop_ids
        self.generation_config._from_model_config = False
        self.generation_config.to_json_file(folder / "generation_config.json")
        settings = {
            "format_version": FORMAT_VERSION,
            "system": self.template.system,
            "chat_template_kwargs": self.template.variables,
        } | ({"labels": self.labels} if self.labels else {})
        (folder / SETTINGS).write_text(json.dumps(settings, indent=2, default=str))

    def _add_tokens(self, ordinary: list[str], special: list[str]) -> None:
        if not ordinary and not special:
            return
        known = self.tokenizer.get_vocab()
        new = [token for token in dict.fromkeys([*special, *ordinary]) if token not in known]
        self.tokenizer.add_tokens([t for t in new if t in special], special_tokens=True)
        self.tokenizer.add_tokens([t for t in new if t not in special])
        self.new_ids = self.tokenizer.convert_tokens_to_ids(new)
        if new:
            say(f"Added to the vocabulary: {' '.join(new)}")

    def _terminators(self) -> tuple[Terminator, Terminator]:
        """For an answer and for a tool call. Neither need be one of the model's EOS tokens."""
        added = self.tokenizer.added_tokens_decoder
        found: list[Terminator] = []
        for texts in self.template.endings:
            closing, following = self.pieces.encode(list(texts))
            ends = [end.token for end in found if end.token in closing]
            ends += [token for token in closing if token in self.eos_ids]
            special = [token for token in closing if token in added and added[token].special]
            if ends:
                found.append(Terminator(ends[0], True))
            elif following and following[0] in self.eos_ids:  # GLM ends by naming the next role
                found.append(Terminator(following[0], False))
            elif special:  # a call may hold special tokens of its own
                found.append(Terminator(special[-1 if found else 0], True))
            else:
                found.append(Terminator(next(iter(self.eos_ids), None), False))
        return found[0], found[-1]


def _generation_config(source: Source, config: Any) -> Any:
    holder = source.holder("generation_config.json")
    if find_file(holder, "generation_config.json"):
        return GenerationConfig.from_pretrained(holder)
    return GenerationConfig.from_model_config(config)
