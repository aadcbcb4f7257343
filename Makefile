PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
EXTRAS ?= dev
BIN := .venv/bin
VENV_PYTHON := $(BIN)/$(notdir $(PYTHON))
INSTALLED := .venv/.installed-$(notdir $(PYTHON))-$(EXTRAS)
BENCHMARKS := commands training mixing overhead subspace certify search streaming finetuning ppo sequences

.PHONY: run test test-pretrained lint docs bench gpu

run: $(INSTALLED)
	$(BIN)/nflkit fit recipes/googlenet_vit.yaml

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile

test-pretrained: $(INSTALLED)
	HF_HUB_ETAG_TIMEOUT=600 $(BIN)/pytest -m pretrained

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

bench: $(INSTALLED)
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

gpu: $(INSTALLED)
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "There is no GPU.")'
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=14 tests/gpu
	$(BIN)/python -m benchmarks.gpu

$(VENV_PYTHON):
	@$(PYTHON) --version 2> /dev/null || { echo "$(PYTHON) was not found. Install Python $(PYTHON_VERSION) from python.org, or run: uv python install $(PYTHON_VERSION)" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

$(INSTALLED): pyproject.toml | $(VENV_PYTHON)
	$(BIN)/pip install --editable '.[$(EXTRAS)]'
	touch $@
