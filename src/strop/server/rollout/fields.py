"""The bodies of a trainer's requests."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from strop.options import SamplingOptions
from strop.options.rollout import BUCKET_BYTES
from strop.server.fields import Fields, Many

Name = Annotated[str, Field(min_length=1, max_length=200)]
Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2})*$", max_length=1024)]
Size = Annotated[int, Field(ge=1, le=BUCKET_BYTES)]
Dtype = Literal["float32", "bfloat16", "float16", "float64"]


class TrainerFields(Fields):
    trainer: Name


class Prompt(Fields):
    prompt_ids: Many[int]
    options: SamplingOptions


class GenerateFields(TrainerFields):
    weights: Name
    requests: Annotated[Many[Prompt], Field(min_length=1)]
    stop_ids: Many[NonNegativeInt]
    stream: bool = False


class Entry(Fields):
    name: Annotated[str, Field(min_length=1, max_length=1000)]
    dtype: Dtype
    shape: Annotated[Many[NonNegativeInt], Field(max_length=8)]


class UpdateFields(TrainerFields):
    weights: Name
    upload: Name  # tells this attempt's buckets from those of an earlier one
    version: NonNegativeInt
    adapter_config: dict[str, Any] | None = None
    tensors: Many[Entry]


class GroupFields(TrainerFields):
    backend: Literal["gloo", "nccl"]


class Handle(Fields):
    """Of memory on a GPU. The names are those of torch's `rebuild_cuda_tensor`."""

    gpu: Name
    tensor_offset: NonNegativeInt
    storage_handle: Hex
    storage_size_bytes: PositiveInt
    storage_offset_bytes: NonNegativeInt
    # The name of shared memory, which may only be one that torch makes.
    ref_counter_handle: Annotated[str, Field(pattern=r"^/torch_[0-9_]{1,60}$")]
    ref_counter_offset: Annotated[int, Field(ge=0, lt=10_000)]
    event_handle: Hex
    event_sync_required: bool


class BucketFields(Fields):
    """Announces a bucket that comes by CUDA IPC, or without a handle by broadcast."""

    size: Size
    handle: Handle | None = None
