"""Exports a Transformers model."""

import gc
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from strop.data.renderer import Renderer
from strop.data.templates.choice import PLAIN
from strop.errors import StropError
from strop.inference.export.card import is_own_card, write_card
from strop.inference.export.checking import Fidelity, Probe, check_pooling
from strop.inference.export.merging import Merged, load_float32, merge, origin_of
from strop.inference.export.prompting import (
    CHATS,
    check_prompts,
    standalone_template,
)
from strop.inference.export.publishing import syncing
from strop.inference.tasks.files import ModelFiles
from strop.model.folding import mergeable_config
from strop.model.scores import VALUE_HEAD, Scoring, attach_head, save_head, scored_inputs
from strop.options.export import ExportOptions
from strop.runs.source import SETTINGS, Source, find_file, loading

# What Transformers, PEFT and Strop read from a model's folder.
_FILES = """
    config.json generation_config.json adapter_config.json strop.json model.safetensors*
    model-*.safetensors value_head.safetensors tokenizer.json tokenizer.model tokenizer_config.json
    special_tokens_map.json added_tokens.json chat_template.jinja chat_template.json
    additional_chat_templates
"""


class TransformersExport:
    def __init__(self, source: Source, renderer: Renderer, options: ExportOptions) -> None:
        self.source, self.renderer, self.options = source, renderer, options
        self.config = mergeable_config(source)
        self.prompts = [renderer.prompt_ids(chat) for chat in CHATS]
        self.template = standalone_template(renderer)
        self.is_foreign = not ModelFiles(source).is_tuned_here
        # Others' classifiers were trained with Transformers' own choice of the token to read.
        self.scored = [] if self.is_foreign else scored_inputs(renderer)

    @staticmethod
    def claims(path: Path) -> bool:
        return any(map(path.match, _FILES.split())) or is_own_card(path)

    def write(self, draft: Path) -> Fidelity:
        merged = merge(self.source, self.renderer)
        storage = self._storage(merged)
        self._save(merged, storage, draft)
        probe, scoring = merged.probe, merged.scoring if merged.head else None
        del merged
        gc.collect(0)  # the copy that is read back takes its place
        written = Source(str(draft), None, self.source.trust_remote_code)
        with syncing(draft), loading("that was exported"):
            tokenizer = AutoTokenizer.from_pretrained(
                draft, trust_remote_code=written.trust_remote_code
            )
            check_prompts(tokenizer, self.prompts)
            report = probe.check(self._read_back(written, probe, scoring), storage)
        if scoring and self.is_foreign and self.template == PLAIN:  # it had none to read by
            (draft / "chat_template.jinja").unlink()
        write_card(draft, self.source, self.options, scoring, report)
        return report

    def _storage(self, merged: Merged) -> str:
        if self.options.dtype != "auto":
            return self.options.dtype
        config = self.config
        if not self.source.adapter and merged.probe.starts and (origin := origin_of(self.source)):
            with suppress(StropError):  # a run saves its own weights in fp32
                config = mergeable_config(origin)
        usual = str(config.dtype).removeprefix("torch.")
        if usual not in ("bfloat16", "float16"):
            return "float32"
        return (
            usual if merged.probe.is_affordable(merged.network, usual, merged.head) else "float32"
        )

    def _save(self, merged: Merged, storage: str, draft: Path) -> None:
        network = merged.network
        state = network.state_dict(keep_vars=True)
        if merged.head:
            state.pop("lm_head.weight", None)
        elif merged.scoring:
            state = {name: value for name, value in state.items() if not name.startswith("score.")}
        for parameter in state.values():
            if isinstance(parameter, torch.nn.Parameter):  # buffers keep their precision
                parameter.data = parameter.data.to(getattr(torch, storage))
        state = {name: value.detach() for name, value in state.items()}
        network.save_pretrained(draft, state_dict=state, max_shard_size=self.options.max_shard_size)
        for shard in draft.glob("*.safetensors"):  # they are made readable by their owner only
            shutil.copymode(draft / "config.json", shard)
        if merged.scoring and merged.head:
            save_head(network, merged.scoring, draft, self.scored)
        elif merged.scoring and (head := find_file(self.source.name, VALUE_HEAD)):
            shutil.copyfile(head, draft / VALUE_HEAD)
        self._save_prompting(draft)

    def _save_prompting(self, draft: Path) -> None:
        self.renderer.tokenizer.chat_template = self.template
        self.renderer.save(draft)
        settings = json.loads((draft / SETTINGS).read_bytes()) | {"is_foreign": self.is_foreign}
        (draft / SETTINGS).write_text(json.dumps(settings, indent=2))

    def _read_back(self, written: Source, probe: Probe, scoring: Scoring | None) -> torch.Tensor:
        if not scoring:
            return probe.outputs(load_float32(written))
        network: Any
        if type(self.config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            network = AutoModelForSequenceClassification.from_pretrained(
                written.base, dtype=torch.float32, trust_remote_code=written.trust_remote_code
            )
            check_pooling(network, self.scored)
        else:
            attach_head(network := load_float32(written, scoring), written, scoring)
        return probe.outputs(network, network.score)
