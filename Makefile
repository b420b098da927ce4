PYTHON ?= python3
EXP ?= mipnerf_dyn
ARGS ?=
FLAVOR ?= cuda
IMAGE ?= toolkit:$(FLAVOR)
BASE_IMAGE ?=
DOCKER_BUILD_ARGS ?=
RUNTIME ?= auto

ifneq ($(words $(FLAVOR)) $(filter cuda cpu,$(FLAVOR)),1 $(FLAVOR))
$(error FLAVOR is '$(FLAVOR)', but must be cuda or cpu)
endif
ifneq ($(words $(RUNTIME)) $(filter auto docker local,$(RUNTIME)),1 $(RUNTIME))
$(error RUNTIME is '$(RUNTIME)', but must be auto, docker or local)
endif

# Exporting would expand them, and Hydra's $${key} is not for make to read.
unexport ARGS EXP
MAKEFLAGS += --no-print-directory

BIN := .venv/bin
# All but torch: enough to start a container.
LAUNCHER := .venv/.launcher
READY := .venv/.ready
UV := build/uv/bin/uv
# By default xdist would leave the files with the fewest tests for last, and those are the slowest.
WORKERS := -n auto --maxprocesses 8 --no-loadscope-reorder

# The site has these in their own places, so that one link serves it and the plain Markdown.
PAGES = $(wildcard *.md docs/*.md docs/*/*.md docs/site/*.css toolkit/experiments/*/*.md toolkit/experiments/*/*.png)

WITH_S3 := $(if $(S3_PID),,$(wildcard ../shared/tools/with-s3))

quote = '$(subst ','\'',$(1))'
COMPOSE_RUN = PWD=$(call quote,$(CURDIR)) FLAVOR=$(FLAVOR) IMAGE=$(IMAGE) \
	TOOLKIT_IMAGE_ID=$$(docker image inspect --format '{{.Id}}' $(IMAGE)) docker compose run --rm

# With RUNTIME=auto, train and test-gpu go where the GPUs can be used, and test stays in .venv.
WHERE := $(RUNTIME)
WHY := RUNTIME=$(RUNTIME)
ifeq ($(RUNTIME),auto)
ifneq ($(filter train test-gpu,$(MAKECMDGOALS)),)
WHERE := $(shell sh docker/require-engine.sh cuda 2>/dev/null && echo docker || echo local)
WHY := $(if $(filter docker,$(WHERE)),a,no) Docker engine with NVIDIA support answers
endif
endif

# test-gpu takes a Python that has torch as it is, if that was named or if .venv is not set up. It needs no network then.
ifneq ($(filter test-gpu,$(MAKECMDGOALS)),)
ifneq ($(RUNTIME),docker)
ifneq ($(filter command line environment,$(origin PYTHON))$(if $(wildcard $(READY)),,absent),)
OWN_PYTHON := $(shell $(PYTHON) -c 'import importlib.util as u; print("yes" * bool(u.find_spec("torch")))')
endif
endif
endif

.PHONY: help setup train test test-all test-gpu wheels chaos bench lint docs build image shell lock
help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-10s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: $(READY) ## Make .venv with the pinned versions

$(LAUNCHER): pyproject.toml requirements/common.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("toolkit needs Python 3.11 or later: pass PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps --require-hashes -r requirements/common.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@

# By version and not by hash, so that pip may take the build that suits this machine, such as a CPU wheel.
$(READY): $(LAUNCHER) requirements/cuda.txt
	sed -n 's/^\([a-z].*\) \\$$/\1/p' requirements/cuda.txt > .venv/constraints.txt
	$(BIN)/pip install --quiet -c .venv/constraints.txt "$$(grep '^torch==' .venv/constraints.txt)"
	@touch $@

train: ## Train: make train EXP=name ARGS="key=value ..." [RUNTIME=docker|local]
ifeq ($(WHERE),docker)
train: image $(LAUNCHER)
	@echo "Training in the container $(IMAGE) ($(WHY))."
	@exec $(BIN)/toolkit train --image $(IMAGE) $(call quote,$(value EXP)) $(value ARGS)
else
train: $(READY)
	@echo "Training in .venv ($(WHY))."
	@exec $(BIN)/toolkit train $(call quote,$(value EXP)) $(value ARGS)
endif

test-gpu: ## Check the promise on this machine's GPUs, and report: make test-gpu [PYTHON=...] [ARGS=--device=sim]
ifeq ($(OWN_PYTHON),yes)
test-gpu:
	@echo "Testing with $(PYTHON) and its own torch."
	@$(PYTHON) tests/gpu/start.py $(value ARGS)
else ifeq ($(WHERE),docker)
test-gpu: image
	@echo "Testing in the container $(IMAGE) ($(WHY))."
	@mkdir -p build
	@$(COMPOSE_RUN) tests python tests/gpu/start.py $(value ARGS)
else
test-gpu: $(READY)
	@echo "Testing in .venv ($(WHY))."
	@$(BIN)/python tests/gpu/start.py $(value ARGS)
endif

wheels: ## Fetch what test-gpu needs on a machine without a network: make wheels FOR=3.12, its Python's version
	@$(PYTHON) tests/gpu/wheels.py $(FOR) $(value ARGS)

test: ## Run the tests, except the long ones; ARGS goes to pytest, and RUNTIME=docker runs them in the image
test-all: ## Run the tests, with the long ones
test: SELECTION := -m "not long"
ifeq ($(RUNTIME),docker)
test test-all: image
	@$(COMPOSE_RUN) tests pytest $(WORKERS) $(SELECTION) $(value ARGS)
else
test test-all: $(READY)
	$(BIN)/pytest $(WORKERS) $(SELECTION) $(value ARGS)
endif

chaos: $(READY) ## Strike runs with 200 random faults: make chaos [ARGS="--faults N --seed N"]
	$(WITH_S3) $(BIN)/python tests/chaos/campaign.py $(value ARGS)

bench: $(READY) ## Time toolkit beside DDP, Accelerate and Lightning: make bench [JSON=FILE] [ARGS=--help]
	$(WITH_S3) $(BIN)/python tests/bench/bench.py $(if $(JSON),--json $(call quote,$(JSON))) $(value ARGS)

lint: $(READY) ## Check style, types and the layers' imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY) ## Write the reference from the code, and build the manual's site in build/site
	$(BIN)/python docs/site/reference.py
	@rm -rf build/pages && mkdir -p build/pages && cp --parents $(PAGES) build/pages && cp docs/site/mkdocs.yml build
	$(BIN)/zensical build --clean --strict --config-file build/mkdocs.yml

build: ## Build the image: make build [FLAVOR=cpu] [BASE_IMAGE=...] [DOCKER_BUILD_ARGS=...]
	@sh docker/require-engine.sh
	@sh docker/build.sh $(FLAVOR) $(IMAGE) $(call quote,$(BASE_IMAGE)) $(value DOCKER_BUILD_ARGS)

# An engine that can run the image, and the image, which is built if it is missing.
image:
	@sh docker/require-engine.sh $(FLAVOR)
	@docker image inspect $(IMAGE) >/dev/null 2>&1 || \
		sh docker/build.sh $(FLAVOR) $(IMAGE) $(call quote,$(BASE_IMAGE)) $(value DOCKER_BUILD_ARGS)

shell: image ## Open a shell in the image, in this folder
	@$(COMPOSE_RUN) shell

lock: $(UV) ## Renew the locks in requirements/; ARGS=--upgrade also moves what is not pinned
	@$(PYTHON) requirements/lock.py $(UV) $(value ARGS)

$(UV): requirements/uv.txt
	$(PYTHON) -m venv build/uv
	build/uv/bin/pip install --quiet --no-deps --require-hashes -r requirements/uv.txt
	@touch $@
