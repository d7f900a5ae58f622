from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from strop.options.base import PathText
from strop.options.data import TokenizerOptions

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
GgufType = Literal["auto", "f32", "f16", "bf16", "q8_0", "q4_k_m"]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class ExportOptions(TokenizerOptions):
    """Export"""

    output_dir: Annotated[PathText, Field(min_length=1)]
    """The folder to write to. Other files in it are left as they are."""
    overwrite_output_dir: bool = False
    """If `output_dir` holds an earlier model's files, move those aside instead of stopping."""
    format: Annotated[Literal["hf", "gguf"], AnyCase] = "hf"
    """A Transformers model, or a GGUF file for llama.cpp with a Modelfile for Ollama."""
    dtype: Dtype = "auto"
    """The precision of the stored weights. `auto` is the base model's (in GGUF, float16), or
    float32 if that would round away much of what was trained."""
    gguf_type: Annotated[GgufType, AnyCase] = "auto"
    """The type of a GGUF file's matrices. `auto` follows `dtype`. `q4_k_m` needs llama.cpp's
    llama-quantize."""
    max_shard_size: str = "5GB"
    """The largest file of a Transformers model, such as 500MB."""

    @field_validator("max_shard_size")
    @classmethod
    def _has_unit(cls, size: str) -> str:
        number, unit = size[:-2], size[-2:].upper()
        if unit not in ("KB", "MB", "GB") or not number.isdecimal() or not int(number):
            raise ValueError("should be a whole number with KB, MB or GB after it")
        return number + unit

    @model_validator(mode="after")
    def _one_type(self) -> Self:
        if self.gguf_type != "auto" and self.format != "gguf":
            raise ValueError("gguf_type needs format gguf")
        return self
