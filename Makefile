PYTHON ?= python3
BIN := .venv/bin
# .venv is a user's install without torch. This one adds torch to it, for the exporters' and loaders' tests.
TORCH := .venv-torch/bin
# On Linux, pip takes a CUDA build of several GB unless it is set to look in PyTorch's index of CPU builds.
WITH_TORCH ?= torch==2.13.0 onnxscript sentencepiece 'sentence-transformers>=6'
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
# torch and the peers are large, so they get an environment of their own.
HEAVY := .venv-heavy/bin
# Optimum needs an older transformers than the exporter's tests do. jiwer and Piper are for the reference suite.
LOADERS := .venv-loaders/bin
PINNED := sentence-transformers==5.1.2 optimum-onnx==0.1.0 transformers==4.57.3 onnxscript jiwer piper-tts
# The reference suite that builds and scores the benchmark's models, and the public data beside it.
YARDSTICK ?= ../shared/yardstick

.PHONY: demo lint test test-torch test-heavy bench

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv-torch/.ready: .venv/.dev
	test -x $(TORCH)/python || $(BIN)/python -m venv --without-pip .venv-torch
	{ echo "$(CURDIR)/src"; $(BIN)/python $(SITE_PACKAGES); } > "$$($(TORCH)/python $(SITE_PACKAGES))/base.pth"
	$(TORCH)/python -m pip install --quiet --no-compile $(WITH_TORCH)
	touch $@

.venv-heavy/.ready: pyproject.toml
	test -x $(HEAVY)/python || $(PYTHON) -m venv .venv-heavy
	$(HEAVY)/python -m pip install --quiet --editable '.[dev,bench]' 'sentence-transformers>=6'
	touch $@

.venv-loaders/.ready: pyproject.toml
	test -x $(LOADERS)/python || $(PYTHON) -m venv .venv-loaders
	$(LOADERS)/python -m pip install --quiet --editable . pytest $(PINNED)
	touch $@

demo: .venv/.base
	$(BIN)/python examples/demo.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-torch: .venv-torch/.ready
	$(TORCH)/python -m pytest -q -m torch tests/models

test: .venv/.dev
	$(MAKE) -j 2 test-torch lint  # each keeps one core busy
	$(BIN)/python -m compileall -q src  # for the many commands that tests start, where Python keeps no bytecode
	$(BIN)/pytest -q -n 2

test-heavy: .venv-heavy/.ready .venv-loaders/.ready
	$(HEAVY)/pytest -q -m 'heavy or torch' -k 'not sentence_transformers and not optimum'
	$(LOADERS)/pytest -q -m heavy tests/models -k '(test_drop_in and sentence_transformers) or optimum'

bench: .venv-heavy/.ready .venv-loaders/.ready
	$(HEAVY)/python benchmarks/models.py $(YARDSTICK)
	$(HEAVY)/python benchmarks/labelled.py $(YARDSTICK)
	$(HEAVY)/python benchmarks/generation.py $(YARDSTICK) $(LOADERS)/python
	$(HEAVY)/python benchmarks/browser.py $(YARDSTICK)/../data
	$(HEAVY)/python benchmarks/ablations.py $(YARDSTICK)
	$(HEAVY)/python benchmarks/cost_model.py
	$(HEAVY)/python benchmarks/cost_model.py wasm
	$(HEAVY)/python benchmarks/depth.py $(YARDSTICK)
	$(HEAVY)/python benchmarks/tasks.py $(YARDSTICK)/../data
	$(HEAVY)/python benchmarks/memory.py
	$(HEAVY)/python benchmarks/tensors.py
	$(HEAVY)/python benchmarks/boosting.py $(YARDSTICK)/../data/higgs
