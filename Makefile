PYTHON ?= python3
# The release that the figures in docs/performance.md were measured with.
TORCH ?= torch==2.13.0
# The runtimes that the slow tests load exports into, and where they go if they are not on PATH.
RUNTIMES ?= "llama.cpp=9222=cpu*" "ollama=0.24.0=cpu*"
PROGRAMS := $(CURDIR)/.programs

.PHONY: demo test test-slow programs lint benchmark

demo: .venv/installed
	.venv/bin/strop train examples/sums/grpo.yaml

test: .venv/installed
	.venv/bin/pytest -q -m "not slow"

test-slow: .venv/installed programs
	PATH="$$PATH:$(PROGRAMS)/bin" .venv/bin/pytest -q -m slow

programs:
	@export PATH="$$PATH:$(PROGRAMS)/bin"; \
	if command -v llama-server && command -v llama-quantize && command -v ollama; then :; \
	elif command -v micromamba; then \
		micromamba create --yes --quiet --prefix "$(PROGRAMS)" --override-channels \
			--channel conda-forge $(RUNTIMES); \
	else \
		echo "The slow tests need llama.cpp and Ollama on PATH, or micromamba to fetch them." >&2; \
		exit 1; \
	fi

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

benchmark: .venv/installed
	.venv/bin/python benchmarks/run.py "$(DATA)"

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet "$(TORCH)"
	.venv/bin/pip install --quiet --editable ".[dev]"
	touch $@
