"""Exports a GGUF file for llama.cpp, with a Modelfile for Ollama."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter, LlamaFileType, dequantize, quantize
from gguf.constants import GGML_QUANT_VERSION

from strop.console import say
from strop.data.renderer import Renderer
from strop.errors import StropError
from strop.inference.export.checking import Fidelity, Probe
from strop.inference.export.gguf.architecture import Architecture
from strop.inference.export.gguf.modelfile import modelfile
from strop.inference.export.gguf.vocabulary import Vocabulary
from strop.inference.export.merging import merge
from strop.inference.export.publishing import syncing
from strop.model.folding import mergeable_config
from strop.model.scores import saved_head
from strop.options.export import ExportOptions
from strop.runs.source import Source, loading

WEIGHTS, MODELFILE = "model.gguf", "Modelfile"
_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_Type = GGMLQuantizationType
_TYPES = {
    "float32": (_Type.F32, LlamaFileType.ALL_F32),
    "float16": (_Type.F16, LlamaFileType.MOSTLY_F16),
    "bfloat16": (_Type.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (_Type.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}


class GgufExport:
    def __init__(self, source: Source, renderer: Renderer, options: ExportOptions) -> None:
        self.source, self.renderer = source, renderer
        given = options.gguf_type
        self.storage = options.dtype if given == "auto" else _DTYPES.get(given, given)
        self.quantizer = shutil.which("llama-quantize")
        if self.storage not in ("auto", *_TYPES) and not self.quantizer:
            raise StropError(
                f"gguf_type {given} needs llama.cpp's llama-quantize, which is not on PATH. "
                "Install llama.cpp, or choose q8_0."
            )
        self.architecture = Architecture(mergeable_config(source))
        with loading(source.name):
            head = saved_head(source)
        if "bias" in head:
            say("GGUF has no place for the value head, so the export only writes text.")
        elif head:
            raise StropError("GGUF can't hold a reward model or classifier. Use format hf.")
        self.vocabulary = Vocabulary(renderer)

    @staticmethod
    def claims(path: Path) -> bool:
        return path.name in (WEIGHTS, MODELFILE)

    def write(self, draft: Path) -> Fidelity:
        network, probe, *_ = merge(self.source, self.renderer)
        storage, path = self._storage(network, probe), draft / WEIGHTS
        if storage in _TYPES:
            self._write_file(network, storage, path)
        else:
            self._write_file(network, "float16", whole := draft / "unquantized.gguf")
            self._quantize(whole, path)
            whole.unlink()
        with syncing(draft):
            self._read_back(network, path)
            report = probe.check(probe.outputs(network), storage)
        try:
            text = modelfile(WEIGHTS, self.renderer, self.vocabulary)
            (draft / MODELFILE).write_text(text, encoding="utf-8", newline="\n")
        except StropError as error:
            say(f"There is no Modelfile for Ollama: {error}")
        return report

    def _storage(self, network: Any, probe: Probe) -> str:
        if self.storage != "auto":
            return self.storage
        is_full = self.architecture.config.dtype == torch.float32
        if is_full and probe.effect is None and self.source.settings():  # Strop tuned it
            say("With no base model to compare with, the weights stay in float32. See gguf_type.")
            return "float32"
        return "float16" if probe.is_affordable(network, "float16") else "float32"

    def _write_file(self, network: Any, storage: str, path: Path) -> None:
        """One tensor at a time, so that there is no second copy of the model."""
        writer = GGUFWriter(path, self.architecture.name)
        wanted, file_type = _TYPES[storage]
        writer.add_file_type(file_type)
        writer.add_quantization_version(GGML_QUANT_VERSION)
        self.architecture.describe(writer, network)
        self.vocabulary.describe(writer, len(network.get_input_embeddings().weight))
        tensors = self.architecture.weights(network) | self.architecture.constants(network)
        types = {name: _type_of(tensor.shape, wanted) for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            row = quantize(tensor.new_zeros(1, tensor.shape[-1]).numpy(), types[name])
            shape = (*tensor.shape[:-1], row.shape[-1])
            size = row.nbytes * tensor.shape[:-1].numel()
            writer.add_tensor_info(name, shape, row.dtype, size, types[name])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in tensors.items():
                ordered = self.architecture.reorder(name, tensor.detach())
                writer.write_tensor_data(quantize(ordered.numpy(), types[name]))
        finally:
            writer.close()

    def _quantize(self, whole: Path, path: Path) -> None:
        command = [
            *map(str, (self.quantizer, whole.resolve(), path.resolve())),
            self.storage.upper(),
        ]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            reason = "\n".join(result.stderr.strip().splitlines()[-3:])
            raise StropError(f"llama-quantize failed with status {result.returncode}: {reason}")

    @torch.no_grad()
    def _read_back(self, network: Any, path: Path) -> None:
        """Replaces each of the network's weights with the file's."""
        stored = {tensor.name: tensor for tensor in GGUFReader(path).tensors}
        for name, weight in self.architecture.weights(network).items():
            values = torch.tensor(dequantize(stored[name].data, stored[name].tensor_type))
            weight.copy_(self.architecture.reorder(name, values.view(weight.shape), back=True))


def _type_of(shape: torch.Size, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    if len(shape) == 1:  # llama.cpp needs norms and biases in full
        return _Type.F32
    return _Type.F16 if wanted == _Type.Q8_0 and shape[-1] % 32 else wanted
