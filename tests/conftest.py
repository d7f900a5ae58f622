import functools

import strop  # noqa: F401  (before torch, as in the command)  # isort: skip
import pytest
import torch
from hypothesis import HealthCheck, settings

from devices import INTERPRETS, USES_TRITON
from support import write_tiny_model

settings.register_profile(
    "quick",
    max_examples=8 if INTERPRETS else 25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
collect_ignore = [] if USES_TRITON else ["cuda"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model of a family."""
    return functools.cache(lambda family: write_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny("llama")


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """With a token for each byte, a list of tools needs a longer context."""
    return write_tiny_model(tmp_path_factory.mktemp("roomy"), "llama", max_position_embeddings=8192)
