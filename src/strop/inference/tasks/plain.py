"""Reads with an unmodified Transformers model: encoders, and what others have trained."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import AutoTokenizer

from strop.data.conversation import Conversation
from strop.data.length import keep_end
from strop.engine.host import Host
from strop.errors import StropError, first_line
from strop.inference.tasks.files import ModelFiles
from strop.inference.tasks.network import count_positions, load_network
from strop.inference.tasks.pooling import Pooling
from strop.inference.tasks.task import Encoded, Item
from strop.kernels import select_kernels
from strop.model.decoder import rope_depends_on_length
from strop.model.hardware import choose_device, fastest_dtype
from strop.model.plugging import plug_projections
from strop.model.projection import WeightVersion
from strop.options.tasks import TaskOptions
from strop.runs.source import loading

MOST_PACKED = 10**9  # parameters: packed weights are a second copy


class PlainReader:
    host: Host | None = None

    def __init__(self, files: ModelFiles, options: TaskOptions, scores: bool = False) -> None:
        source, self._device = files.source, choose_device(options.device)
        for name in "quantization_bit", "chat_template":
            if getattr(options, name):
                raise StropError(f"{name} can't be used with {source.name}, which runs unmodified.")
        dtype = torch.float32 if options.dtype == "auto" else getattr(torch, options.dtype)
        if options.dtype == "auto" and self._device.type != "cpu" and not files.is_encoder:
            dtype = fastest_dtype(self._device, fused=False)
        with loading(source.name):
            holder, trust = source.holder("tokenizer_config.json"), source.trust_remote_code
            self.tokenizer = AutoTokenizer.from_pretrained(holder, trust_remote_code=trust)
            self.network = load_network(source, dtype, scores)
        if self.tokenizer.vocab_size <= len(self.tokenizer.all_special_ids):
            raise StropError(f"The model {source.name} has no tokenizer files.")
        self.config, config = self.network.config, self.network.config.get_text_config()
        self.positions = count_positions(self.network)
        self.longest: int = min(self.tokenizer.model_max_length, self.positions)
        self.vocabulary_size: int = config.vocab_size
        self._scores, self._options, self._budget = scores, options, options.max_step_tokens
        # A decoder's classifier finds its last token by this id. Without one, it takes no batch.
        self._pad_id: int | None = getattr(config, "pad_token_id", None)
        if self._pad_id is None and scores:
            self._budget = 1
        self._prepare(source.name, dtype)

    def encode(self, item: Item, truncate: bool) -> Encoded:
        if isinstance(item, list):
            return Encoded(item[: self.longest] if truncate else item)
        if isinstance(item, str) or item.text is not None:
            return self._tokenize([item if isinstance(item, str) else item.text or ""], truncate)
        if self.tokenizer.chat_template:
            return self._chat(item, truncate)
        if len(item.messages) > 2:
            raise StropError("this model has no chat template: it reads one message, or a pair.")
        return self._tokenize([message["content"] for message in item.messages], truncate)

    def encode_pair(self, query: str, document: str, truncate: bool) -> Encoded:
        return self._tokenize([query, document], truncate)

    def logits(self, encoded: list[Encoded]) -> Tensor:
        return self.read(encoded, lambda logits, _: logits.float())

    def read(self, encoded: list[Encoded], head: Callable[[Tensor, Encoded], Tensor]) -> Tensor:
        """What `head` makes of each input's logits, or of its hidden states [tokens, width]."""
        found: dict[int, Tensor] = {}
        for rows in self._batches([len(item) for item in encoded]):
            outputs = self._forward([encoded[row] for row in rows])
            found |= {row: head(out, encoded[row]) for row, out in zip(rows, outputs, strict=True)}
        return torch.stack([found[row] for row in range(len(encoded))])

    def pooled(self, encoded: list[Encoded], pooling: Pooling) -> Tensor:
        return self.read(encoded, lambda states, item: pooling.pool(states, item.prompt_length))

    def _prepare(self, name: str, dtype: torch.dtype) -> None:
        with loading(name):
            self.network.to(self._device)
            has_fixed_rope = not rope_depends_on_length(self.config.get_text_config())
            self._may_pad = has_fixed_rope and self._ignores_padding()
        if self._device.type == "cpu" and self.network.num_parameters() <= MOST_PACKED:
            plug_projections(self.network, select_kernels(self._device, dtype), WeightVersion())

    def _tokenize(self, texts: list[str], truncate: bool) -> Encoded:
        cut = {"truncation": True, "max_length": self.longest} if truncate else {}
        # As a batch of one: alone, an empty second text would be taken for none.
        found = self.tokenizer(*([text] for text in texts), verbose=False, **cut)
        return Encoded(found["input_ids"][0], found.get("token_type_ids", [None])[0])

    def _chat(self, conversation: Conversation, truncate: bool) -> Encoded:
        messages, options = conversation.messages, self._options
        if options.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": options.system}, *messages]
        variables = (options.chat_template_kwargs or {}) | conversation.template_variables
        try:
            ids = self.tokenizer.apply_chat_template(
                messages, tools=conversation.tools, return_dict=False, **variables
            )
        except Exception as error:  # a template may raise anything
            raise StropError(f"the chat template failed: {first_line(error)}") from error
        return Encoded(
            keep_end(ids, self.longest, self.tokenizer.bos_token_id) if truncate else ids
        )

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Longest first. An input joins a batch only if it needs little padding there."""
        rows: list[int] = []
        for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
            width = lengths[rows[0]] if rows else 0
            padding = width - lengths[row]
            most = (max(width // 8, 4) if self._device.type == "cpu" else width) * self._may_pad
            if rows and ((len(rows) + 1) * width > self._budget or padding > most):
                yield rows
                rows = []
            rows.append(row)
        yield rows

    def _forward(self, batch: list[Encoded]) -> list[Tensor]:
        width = max(map(len, batch))

        def padded(rows: list[list[int]], filler: int) -> Tensor:
            filled = [row + [filler] * (width - len(row)) for row in rows]
            return torch.tensor(filled, device=self._device)

        inputs = {
            "input_ids": padded([item.token_ids for item in batch], self._pad_id or 0),
            "attention_mask": padded([[1] * len(item) for item in batch], 0),
        }
        if any(item.type_ids for item in batch):
            inputs["token_type_ids"] = padded([item.type_ids or [] for item in batch], 0)
        outputs = self.network(**inputs)[0]
        if self._scores:
            return list(outputs)
        return [states[: len(item)] for states, item in zip(outputs, batch, strict=True)]

    @torch.no_grad()
    def _ignores_padding(self) -> bool:
        """Convolutions and Fourier layers don't, whatever the mask says."""
        if self._budget == 1:
            return False
        short, long = (self._tokenize([text], True) for text in ("a b c", "a b c d e f g h i j k"))
        alone, beside = self._forward([short])[0], self._forward([short, long])[0]
        tolerance = max(1e-4, 8 * torch.finfo(alone.dtype).eps) * float(alone.abs().max())
        return bool((alone - beside).abs().max() <= tolerance)
