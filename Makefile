# Ray and vLLM, which the tests need, have no builds for a newer Python.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
# The runtimes that the slow tests load exports into, unless others are on PATH. Each gets its own
# folder: side by side, Ollama would load llama.cpp's copy of ggml and crash.
LLAMA_CPP ?= llama.cpp=9222=cpu*
OLLAMA ?= ollama=0.24.0=cpu*
PROGRAMS := $(CURDIR)/.programs
WITH_PROGRAMS := PATH="$$PATH:$(PROGRAMS)/llama.cpp/bin:$(PROGRAMS)/ollama/bin"
# vLLM's CPU build links to libnuma. It is fetched where the system has none.
WITH_NUMA := LD_LIBRARY_PATH="$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$(PROGRAMS)/numa/lib"
FETCH := micromamba create --yes --quiet --override-channels --channel conda-forge --prefix
GPU_TESTS := tests/cuda tests/kernels/test_ops.py tests/model/test_parity.py \
	tests/engine/test_generation.py tests/training/test_memory.py

.PHONY: demo test test-slow test-triton test-oldest test-guards gpu programs engines reference lint benchmark

# Tests start hundreds of processes, and each would compile Strop's source anew.
unexport PYTHONDONTWRITEBYTECODE

demo: .venv/installed
	.venv/bin/strop train examples/sums/grpo.yaml

test: .venv/installed
	.venv/bin/pytest -q -m "not slow" --numprocesses 2

test-slow: .venv/installed programs engines
	$(WITH_PROGRAMS) $(WITH_NUMA) .venv/bin/pytest -q -m slow --numprocesses 2 --dist loadfile

# The GPU's kernels without a GPU: run by Triton's interpreter, and compiled for sm_80 and sm_90.
test-triton: .venv/installed
	TRITON_INTERPRET=1 .venv/bin/pytest -q --numprocesses 2 tests/cuda tests/kernels/test_ops.py

# The fast tests on the oldest Transformers that Strop supports.
test-oldest:
	$(PYTHON) -m venv .venv/oldest
	.venv/oldest/bin/pip install --quiet --editable ".[dev]" "transformers==5.17.*"
	.venv/oldest/bin/pytest -q -m "not slow" --numprocesses 2

test-guards: .venv/installed
	.venv/bin/python tests/guards/run.py

# With $(PYTHON) as it is, so that it needs no network.
gpu:
	PYTHONPATH="src:$$PYTHONPATH" HF_HUB_OFFLINE=1 TEST_DEVICE=cuda $(PYTHON) -m pytest -q \
		-m "not slow" -k "not smollm" $(GPU_TESTS)
	PYTHONPATH="src:$$PYTHONPATH" $(PYTHON) benchmarks/gpu/run.py

programs:
	$(WITH_PROGRAMS); command -v llama-server || $(FETCH) "$(PROGRAMS)/llama.cpp" "$(LLAMA_CPP)"
	$(WITH_PROGRAMS); command -v ollama || $(FETCH) "$(PROGRAMS)/ollama" "$(OLLAMA)"

# vLLM's CPU build in an environment of its own, and the sources of SGLang and LMDeploy.
engines: .venv/installed
	.venv/bin/python benchmarks/environments.py
	$(WITH_NUMA) .venv/bin/python -c "import ctypes; ctypes.CDLL('libnuma.so.1')" 2>/dev/null \
		|| $(FETCH) "$(PROGRAMS)/numa" libnuma

reference: .venv/installed
	.venv/bin/python scripts/reference.py

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

benchmark: .venv/installed
	.venv/bin/python benchmarks/run.py "$(DATA)"

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[dev]"
	touch $@
