PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode $(addprefix --find-links ,$(PIP_FIND_LINKS))

export DO_NOT_TRACK := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export VLLM_NO_USAGE_STATS := 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench

demo: .venv/.demo
	$(BIN)/flyte run --local examples/quickstart.py main

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.demo: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --editable '.[torch]' --group demo
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --editable '.[torch,flytekit,serve,data]' --group dev
	touch $@

include $(wildcard make/*.mk)
