# `make quickstart` and `make test` set up all they need in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
GPU_EXTRA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo ,cuda)
CSRC = $(shell find csrc -type f)

.PHONY: quickstart test asan lint format

quickstart: $(VENV)/.with-run
	$(BIN)/bert-engine pretrain quickstart

test: $(VENV)/.with-test
	$(BIN)/bert-engine build
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 8 --dist worksteal $(ARGS)

# The CPU back end under GCC's AddressSanitizer, in a build of its own. Python is not instrumented, so the runtime is
# preloaded, with the C++ library whose exceptions it intercepts.
asan: export BERT_ENGINE_CXXFLAGS = -fsanitize=address -fno-omit-frame-pointer -g1
asan: export CUDA_VISIBLE_DEVICES =
asan: $(VENV)/.with-test
	$(BIN)/bert-engine build
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -m pytest --capture=sys -m "not gpu and not slow and not hub" \
		tests/layer tests/ops tests/runtime/test_optimizer.py tests/models/test_embedding.py \
		tests/models/test_cross_entropy.py $(ARGS)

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
