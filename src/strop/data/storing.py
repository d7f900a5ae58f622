"""Sampled Samples as named arrays, exactly, for checkpoints."""

from collections import defaultdict

import numpy as np

from strop.data.sample import Sample, Sampled
from strop.options import SamplingOptions

_FIELDS = (
    "row",
    "token_ids",
    "weights",
    "advantage",
    "reference_logprobs",
    "old_logprobs",
    "old_values",
    "returns",
)


def pack_samples(samples: list[Sample]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for index, sample in enumerate(samples):
        values = {name: getattr(sample, name) for name in _FIELDS}
        if sample.sampled:
            values |= {"logprobs": sample.sampled.logprobs, "kept": sample.sampled.kept}
        arrays |= {f"{index}.{k}": np.array(v) for k, v in values.items() if v is not None}
    return arrays


def unpack_samples(arrays: dict[str, np.ndarray], options: SamplingOptions) -> list[Sample]:
    fields: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    for key, array in arrays.items():
        index, name = key.split(".")
        fields[int(index)][name] = array if array.ndim else array.item()
    samples = []
    for _, own in sorted(fields.items()):
        sampled = Sampled(options, own.pop("logprobs"), own.pop("kept"))
        samples.append(Sample(**own, sampled=sampled))  # type: ignore[arg-type]
    return samples
