# `make quickstart` and `make test` set up all they need in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
GPU_EXTRA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo ,cuda)
CSRC = $(shell find csrc -type f)

.PHONY: quickstart test lint format

quickstart: $(VENV)/.with-run
	$(BIN)/bert-engine pretrain quickstart

test: $(VENV)/.with-test
	$(BIN)/bert-engine build
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CSRC)
	$(BIN)/mypy

format: $(VENV)/.with-lint
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

comma := ,
extras = $(patsubst $(comma)%,%,$(filter-out run,$*)$(GPU_EXTRA))

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install '$(TORCH)' --editable '.$(if $(extras),[$(extras)])'
	touch $@
