"""A tokenizer as llama.cpp takes it: a vocabulary, and the name of a way to split text."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from strop.data.renderer import Renderer
from strop.errors import StropError
from strop.inference.export.prompting import CHATS, standalone_template

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# (the splits in order, whether a word that is a token skips the merges): llama.cpp's name
_SPLITS = {
    (("bytes",), False): "gpt-2",
    (("digits", "bytes"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"),), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), False): "smaug-bpe",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_TEKKEN,), True): "tekken",
}
_SPACE = "\u2581"
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND = {"type": "Prepend", "prepend": _SPACE}


class Vocabulary:
    """Read from the tokenizer as it was loaded, since its class may overrule its files."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer, self.tokenizer = renderer, renderer.tokenizer
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise _unwritable(f"a tokenizer of the class {type(self.tokenizer).__name__}")
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        self.model = spec["model"]
        if self.model["type"] != "BPE":
            raise _unwritable(f"a {self.model['type']} tokenizer")
        self.added = self.tokenizer.added_tokens_decoder
        for token in map(self.added.get, renderer.marker_ids):
            if token.lstrip or token.rstrip:
                raise _unwritable(f"the token {token.content}, which takes up the space beside it")

        self.template = standalone_template(renderer, fixed=True)
        prompt = renderer.prompt_ids(CHATS[1])
        # Runtimes add the BOS token to chat prompts too, so the template has the last word.
        self.adds_bos = renderer.adds_bos and prompt[0] == self.tokenizer.bos_token_id
        self.lead = ""  # what a prompt needs before it to get the same ids
        normalizers = _steps(spec["normalizer"], "normalizers")
        splits = _steps(spec["pre_tokenizer"], "pretokenizers")
        self.splitting = None if self.model["byte_fallback"] else self._name(normalizers, splits)
        self.adds_space = not self.splitting and self._adds_space(normalizers, splits, prompt)

    def describe(self, writer: GGUFWriter, size: int) -> None:
        """`size` is the number of embeddings, which may include some for no token."""
        known = {index: token for token, index in self.tokenizer.get_vocab().items()}
        tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
        writer.add_tokenizer_model("gpt2" if self.splitting else "llama")
        writer.add_tokenizer_pre(self.splitting or "default")
        writer.add_token_list(tokens)
        writer.add_token_types([self._type(index, known.get(index)) for index in range(size)])
        if self.splitting:
            # llama.cpp insists on one merge. Nothing makes these parts, so it never applies.
            writer.add_token_merges(
                [" ".join(pair) for pair in self.model["merges"]] or ["<a> <b>"]
            )
        else:  # it makes the token with the highest score first
            merges = list(enumerate(self.model["merges"]))
            ranks = {"".join(pair): rank for rank, pair in reversed(merges)}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(self.adds_space)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        self._describe_roles(writer, size)
        template = self.template
        named = template if isinstance(template, dict) else {"default": template}
        lead = f'{{{{- "{self.lead}" }}}}' if self.lead else ""
        writer.add_chat_template([{"name": n, "template": lead + t} for n, t in named.items()])

    def _describe_roles(self, writer: GGUFWriter, size: int) -> None:
        renderer = self.renderer
        roles = {r: getattr(self.tokenizer, f"{r}_token_id") for r in ("bos", "eos", "unk", "pad")}
        # llama.cpp stops at three tokens by role, and at well-known ones by name.
        ends = dict.fromkeys(
            [renderer.answer_end.token, renderer.call_end.token, *renderer.stop_ids]
        )
        others = [token for token in ends if token not in (None, roles["eos"])]
        roles |= dict(zip(("eot", "eom"), others, strict=False))
        for role, token in roles.items():
            if token is not None and token < size:
                getattr(writer, f"add_{role}_token_id")(token)
        writer.add_array("tokenizer.ggml.eos_token_ids", renderer.stop_ids)  # Ollama's own key

    def _type(self, index: int, token: str | None) -> TokenType:
        if token is None:
            return TokenType.UNUSED
        if index in self.added:
            is_hidden = index in self.renderer.hidden_ids
            return TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
        is_byte = not self.splitting and re.fullmatch("<0x[0-9A-F]{2}>", token)
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    def _name(self, normalizers: list[Any], splits: list[Any]) -> str:
        if others := [step["type"] for step in normalizers if step["type"] != "NFC"]:
            raise _unwritable(f"the tokenizer's normalizer {others[0]}")
        cuts = tuple(cut for step in splits if (cut := _cut(step)))
        name = _SPLITS.get((cuts, self.model["ignore_merges"]))
        if not name or splits[-1]["type"] != "ByteLevel":
            raise _unwritable(f"the pre-tokenizer {json.dumps(splits):.300}")
        return name

    def _adds_space(self, normalizers: list[Any], splits: list[Any], prompt: list[int]) -> bool:
        """llama.cpp puts a space at the start and after each added token, or nowhere."""
        if normalizers in ([_PREPEND, _REPLACE], [_REPLACE]) and not splits:
            spaced = [token.content for token in self.added.values() if token.normalized]
            if spaced and _PREPEND in normalizers:
                raise _unwritable(f"the token {spaced[0]}, which is only found after a space")
            return _PREPEND in normalizers
        if normalizers or [(s["type"], s.get("split")) for s in splits] != [("Metaspace", False)]:
            raise _unwritable(f"the pre-tokenizer {json.dumps([*normalizers, *splits]):.300}")
        scheme, template = splits[0]["prepend_scheme"], self.renderer.template
        text = template.prompt(template.prepare(CHATS[1]))
        if scheme == "first" and prompt[0] not in self.added and not text.startswith(" "):
            self.lead = " "
        # `always` adds none before a space, and llama.cpp would.
        markers = [self.added[index].content for index in self.renderer.marker_ids]
        is_spaced = text.startswith(" ") or any(f"{marker} " in text for marker in markers)
        if scheme == "always" and is_spaced:
            raise _unwritable(
                "a legacy SentencePiece tokenizer whose template has spaces of its own"
            )
        return scheme == "always"


def _steps(stage: dict[str, Any] | None, key: str) -> list[Any]:
    if stage and stage["type"] == "Sequence":
        return [step for part in stage[key] for step in _steps(part, key)]
    return [stage] if stage else []


def _cut(step: dict[str, Any]) -> str | None:
    """How a step splits text, in the terms of `_SPLITS`."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "bytes" if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    if step["type"] == "Split" and (step["behavior"], step["invert"]) == ("Isolated", False):
        return step["pattern"].get("Regex", "unknown")
    return "unknown"


def _unwritable(what: str) -> StropError:
    return StropError(f"GGUF export can't write {what}: llama.cpp would tokenize differently.")
