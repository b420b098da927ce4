PYTHON ?= python3
EXP ?= mipnerf_dyn
ARGS ?=

BIN := .venv/bin
READY := .venv/.ready

.PHONY: help setup train test lint
help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-10s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: $(READY) ## Make .venv with the pinned versions

$(READY): pyproject.toml requirements/dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("toolkit needs Python 3.11 or later: pass PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@

train: $(READY) ## Train: make train EXP=name ARGS="key=value ..."
	$(BIN)/toolkit train "$(EXP)" $(value ARGS)

test: $(READY) ## Run the tests; ARGS goes to pytest
	$(BIN)/pytest -n auto --maxprocesses 8 $(value ARGS)

lint: $(READY) ## Check style, types and the layers' imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
