# Every target sets up what it needs in $(VENV). docs/development.md describes them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile

# TorchRec asks for FBGEMM's GPU build. What it really needs is in requirements-dev.txt.
TORCHREC := torchrec==1.8.0; sys_platform == "linux" and platform_machine == "x86_64"

# Python compiles only the modules that are used, and must be allowed to keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint bench

run: $(VENV)/.run
	$(BIN)/fastemb train $(if $(FILE),"$(FILE)") $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.peers $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(PIP) --editable ".[cli]"
	touch $@

$(VENV)/.dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(PIP) --requirement requirements-dev.txt --editable .
	$(PIP) --no-deps '$(TORCHREC)'
	touch $@
