PYTHON ?= python3
MODEL ?=
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(PATH):$(CURDIR)/.tools/bin
# The test install leaves byte-compiling to the first import: most of its modules are never used.
unexport PYTHONDONTWRITEBYTECODE

INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
BUILD_INPUTS := pyproject.toml constraints.txt hatch_build.py $(shell find kernels -name '*.[ch]')

# The oldest Triton that pyproject.toml admits. It lies beside the one that constraints.txt pins.
OLD_TRITON := $(shell sed -n 's/^ *"triton>=\([0-9.]*\).*/\1/p' pyproject.toml)
OLD_TRITON_DIR := $(VENV)/triton-$(OLD_TRITON)

.PHONY: serve quick test test-old-triton lint protos docs chaos gpu-check tools

serve: $(VENV)/.installed
	@$(BIN)/epd serve $(MODEL)

quick: lint
	$(BIN)/pytest --quiet --quick

# Three at once on two cores, since many tests wait for a timeout or a download.
test: $(VENV)/.installed-dev tools
	$(BIN)/pytest --quiet --numprocesses 3 --dist loadfile --no-loadscope-reorder

# One core interprets while the other compiles, which leaves time for one card.
ifeq ($(shell uname -s),Linux)
test-old-triton: $(VENV)/.installed-dev $(OLD_TRITON_DIR)/.installed
	PYTHONPATH=$(CURDIR)/$(OLD_TRITON_DIR) $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile \
		--no-loadscope-reorder tests/kernels/gpu -k 'not sm_80 and not sm_89'
else
test-old-triton:
	@echo "Triton is published for Linux only"
endif

lint: $(VENV)/.installed-dev tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_protos.py --check
	$(BIN)/python scripts/generate_flags.py --check
	@if command -v buf >/dev/null; then buf lint protos; else echo "No buf: protos not linted"; fi

protos: $(VENV)/.installed-dev
	$(BIN)/python scripts/generate_protos.py

docs: $(VENV)/.installed
	$(BIN)/python scripts/generate_flags.py

chaos: $(VENV)/.installed-dev tools
	$(BIN)/python -m tests.chaos $(ARGS)

gpu-check: $(VENV)/.installed-test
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

$(VENV)/.installed-test: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing epd and pytest into $(VENV); the first time takes a few minutes"
	$(INSTALL) '.[test]'
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing epd and its test tools into $(VENV); the first time takes a few minutes"
	$(INSTALL) '.[dev]' --no-compile
	@touch $@ $(VENV)/.installed $(VENV)/.installed-test

$(OLD_TRITON_DIR)/.installed: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) triton==$(OLD_TRITON)
	@touch $@
