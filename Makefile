PYTHON ?= python3
# The release that the figures in docs/performance.md were measured with.
TORCH ?= torch==2.13.0

.PHONY: demo test lint benchmark

demo: .venv/installed
	.venv/bin/strop train examples/sums/grpo.yaml

test: .venv/installed
	.venv/bin/pytest -q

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
