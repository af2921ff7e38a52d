PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# .venv is a user's install without torch. This one adds torch to it, for the exporters' and loaders' tests.
TORCH_VENV := .venv-torch
TORCH := $(TORCH_VENV)/bin
# On Linux, pip takes a CUDA build of several GB unless it is set to look in PyTorch's index of CPU builds.
WITH_TORCH ?= torch==2.13.0 onnxruntime-genai onnxscript sentencepiece 'sentence-transformers>=6' silero-vad
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
# The versions that the two test environments get. They are constraints, so a package that a platform does not
# need is left out. Where a version has no build for your Python, `make test LOCKED=no` takes the newest.
LOCKED ?= yes
ifeq ($(LOCKED),yes)
TEST_LOCK := constraints/test.txt
TORCH_LOCK := constraints/torch.txt
endif
FREEZE := -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools
# torch and the peers are large, so they get an environment of their own.
HEAVY := .venv-heavy/bin
# Optimum needs an older transformers than the exporter's tests do. jiwer and Piper are for benchmarks/generation.py.
LOADERS := .venv-loaders/bin
PINNED := torch==2.13.0 sentence-transformers==5.1.2 optimum-onnx==0.1.0 transformers==4.57.3 onnxscript jiwer piper-tts
# The benchmarks' public data, their float models, and further flags for them, such as --again.
BENCH_DATA ?= build/bench/data
BENCH_WORK ?= build/bench/models
BENCH_FLAGS ?=
BENCH_OPTIONS = --data $(BENCH_DATA) --work $(BENCH_WORK) $(BENCH_FLAGS)

.PHONY: demo lint test test-base test-torch test-heavy lock bench-data bench

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml $(TEST_LOCK)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(addprefix --constraint=,$(TEST_LOCK)) --editable '.[dev]'
	touch $(VENV)/.base $@

$(TORCH_VENV)/.ready: $(VENV)/.dev $(TORCH_LOCK)
	test -x $(TORCH)/python || $(BIN)/python -m venv --without-pip $(TORCH_VENV)
	{ echo "$(CURDIR)/src"; $(BIN)/python $(SITE_PACKAGES); } > "$$($(TORCH)/python $(SITE_PACKAGES))/base.pth"
	$(TORCH)/python -m pip install --quiet --no-compile $(addprefix --constraint=,$(TORCH_LOCK)) $(WITH_TORCH)
	touch $@

.venv-heavy/.ready: pyproject.toml
	test -x $(HEAVY)/python || $(PYTHON) -m venv .venv-heavy
	$(HEAVY)/python -m pip install --quiet --editable '.[dev,bench]' 'sentence-transformers>=6' silero-vad ultralytics
	touch $@

.venv-loaders/.ready: pyproject.toml
	test -x $(LOADERS)/python || $(PYTHON) -m venv .venv-loaders
	$(LOADERS)/python -m pip install --quiet --editable . pytest $(PINNED)
	touch $@

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-torch: $(TORCH_VENV)/.ready
	$(TORCH)/python -m pytest -q -m torch tests/models

# Each worker starts on a run of neighbouring tests, so that a module's fixtures and kernels are mostly made once.
test-base: lint
	$(BIN)/python -m compileall -q src  # for the many commands that tests start, where Python keeps no bytecode
	$(BIN)/pytest -q -n 2 --dist worksteal

test: $(VENV)/.dev
	$(MAKE) -j 2 test-torch test-base

test-heavy: .venv-heavy/.ready .venv-loaders/.ready bench-data
	$(HEAVY)/pytest -q -m 'heavy or torch' -k 'not sentence_transformers and not optimum'
	$(LOADERS)/pytest -q -m heavy tests/models -k '(test_drop_in and sentence_transformers) or optimum'

# Installs the newest versions afresh, and records them. A local suffix, as in 2.13.0+cpu, names one platform's build.
lock:
	rm -rf build/lock
	$(MAKE) build/lock/torch/.ready VENV=build/lock/test TORCH_VENV=build/lock/torch LOCKED=no
	build/lock/test/bin/python $(FREEZE) > build/lock/test.txt
	build/lock/torch/bin/python $(FREEZE) --path build/lock/torch/lib/*/site-packages > build/lock/torch.txt
	for name in test torch; do sed 's/+.*//' build/lock/$$name.txt > constraints/$$name.txt; done
	rm -rf build/lock

bench-data: $(VENV)/.base
	$(BIN)/python benchmarks/fetch_data.py --data $(BENCH_DATA)

bench: bench-data .venv-heavy/.ready .venv-loaders/.ready
	$(HEAVY)/python benchmarks/models.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/labelled.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/media.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/bounds.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/generation.py $(BENCH_OPTIONS) --optimum-python $(LOADERS)/python
	$(HEAVY)/python benchmarks/chat.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/browser.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/runtimes.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/ablations.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/rules.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/cost_model.py --work $(BENCH_WORK)
	$(HEAVY)/python benchmarks/cost_model.py wasm
	$(HEAVY)/python benchmarks/depth.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/tasks.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/memory.py $(BENCH_OPTIONS)
	$(HEAVY)/python benchmarks/tensors.py
	$(HEAVY)/python benchmarks/boosting.py $(BENCH_DATA)/higgs
	$(HEAVY)/python benchmarks/boosting_dask.py
