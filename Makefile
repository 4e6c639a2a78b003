PYTHON ?= python3
MODEL ?=
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(PATH):$(CURDIR)/.tools/bin
# The test install leaves byte-compiling to the first import: most of its modules are never used.
unexport PYTHONDONTWRITEBYTECODE

INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
BUILD_INPUTS := pyproject.toml constraints.txt hatch_build.py $(shell find kernels -name '*.[ch]')

.PHONY: serve quick test lint protos chaos gpu-check tools

serve: $(VENV)/.installed
	@$(BIN)/epd serve $(MODEL)

quick: lint
	$(BIN)/pytest --quiet --quick

# Three at once on two cores, since many tests wait for a timeout or a download.
test: $(VENV)/.installed-dev tools
	$(BIN)/pytest --quiet --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.installed-dev tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_protos.py --check
	@if command -v buf >/dev/null; then buf lint protos; else echo "No buf: protos not linted"; fi

protos: $(VENV)/.installed-dev
	$(BIN)/python scripts/generate_protos.py

chaos: $(VENV)/.installed-dev tools
	$(BIN)/python -m tests.chaos $(ARGS)

gpu-check: $(VENV)/.installed-dev
	$(BIN)/python -m tests.gpu_check $(ARGS)

tools:
	@scripts/install_tools.sh

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "epd needs Python 3.11+")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing epd into $(VENV); the first time takes a few minutes"
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing epd and its test tools into $(VENV); the first time takes a few minutes"
	$(INSTALL) '.[dev]' --no-compile
	@touch $@ $(VENV)/.installed
