PYTHON ?= python3
GPU_PYTHON ?= 3.12
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --only-binary :all: --constraint constraints.txt
PYTEST = $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile
BARE = PYTHONPATH=$(CURDIR):$(CURDIR)/src:$(CURDIR)/.bench/site

.PHONY: demo test test-real test-long test-faults test-mmdet lint bench wheels bench-gpu peers

demo: .venv/.base  ## Race ResNet-50's baseline and fast recipes on handwritten digits, and write the report.
	$(BIN)/vivace compare recipes.resnet50_imagenet:baseline "recipes.resnet50_imagenet:fast --duration 3ep" \
		--duration 4ep --lengths 0.25 1 --out runs/demo

test: .venv/.all  ## Needs no network and no data.
	$(PYTEST) -m "not real and not long"

test-real: .venv/.all  ## Needs the data sets in docs/contributing.md, and the Hugging Face hub.
	$(PYTEST) -m real

test-long: .venv/.all
	$(PYTEST) -m long

test-faults: .venv/.all  ## Kills a run at 100 random moments, on one process and on two.
	$(BIN)/pytest -q -rP tests/cluster/test_faults.py -k "random_moments and 100"

test-mmdet:  ## Needs micromamba.
	bash tests/mmdet/run.sh

lint: .venv/.all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.all .venv-peers/.ready  ## Every CPU row, or ROWS="cifar gpt2". It resumes if stopped.
	$(BIN)/python -m benchmarks.race $(ROWS)
ifndef ROWS
	$(BIN)/python -m benchmarks.ablate
	$(BIN)/python -m benchmarks.limits
	.venv-peers/bin/python -m benchmarks.baselines
	$(BIN)/python -m benchmarks.loading --photos $$($(BIN)/python -m benchmarks.sources imagenet-photos | tail -1) \
		--text $$($(BIN)/python -m benchmarks.sources python-docs | tail -1)
endif
	$(BIN)/python -m benchmarks.publish

wheels: .venv/.base  ## What bench-gpu needs on a machine that has torch and timm, and no network.
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) --dest .wheels \
		--requirement benchmarks/offline.txt

bench-gpu:  ## The GPU tests and rows, with this machine's own torch. Run `make wheels` first if it has no network.
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target .bench/site \
		$(if $(wildcard .wheels),--no-index --find-links .wheels) --requirement benchmarks/offline.txt
	-$(BARE) $(PYTHON) -m pytest -q --numprocesses auto --maxprocesses 10 -m gpu $$(grep -rl mark.gpu tests --include "*.py")
	$(BARE) $(PYTHON) -m benchmarks.gpu

peers: .venv-peers/.ready  ## Composer and Lightning, for benchmarks/.

.venv-peers/.ready: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --editable . lightning
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	.venv-peers/bin/pip install --quiet --no-deps mosaicml==0.32.1
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/.all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[all,dev]"
	@touch $@ .venv/.base
