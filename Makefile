PYTHON ?= python3
BIN := .venv/bin
# torch and the peers are large, so they get an environment of their own.
HEAVY := .venv-heavy/bin
# sentence-transformers' ONNX backend needs an older transformers than the exporter's tests do.
LOADERS := sentence-transformers==5.1.2 optimum-onnx==0.1.0 transformers==4.57.3
# The reference suite that builds and scores the benchmark's models, and the public data beside it.
YARDSTICK ?= ../shared/yardstick

.PHONY: demo test test-heavy bench

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv-heavy/.ready: pyproject.toml
	test -x $(HEAVY)/python || $(PYTHON) -m venv .venv-heavy
	$(HEAVY)/python -m pip install --quiet --editable '.[dev,bench]' 'sentence-transformers>=6'
	touch $@

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2

test-heavy: .venv-heavy/.ready
	$(HEAVY)/pytest -q -m heavy -k 'not sentence_transformers'
	test -x .venv-loaders/bin/python || $(PYTHON) -m venv .venv-loaders
	.venv-loaders/bin/python -m pip install --quiet --editable . pytest $(LOADERS)
	.venv-loaders/bin/pytest -q -m heavy tests/models/test_drop_in.py -k sentence_transformers

bench: .venv-heavy/.ready
	$(HEAVY)/python benchmarks/models.py $(YARDSTICK)
	$(HEAVY)/python benchmarks/ablations.py $(YARDSTICK)
	$(HEAVY)/python benchmarks/kernels.py
	$(HEAVY)/python benchmarks/depth.py
	$(HEAVY)/python benchmarks/tasks.py $(YARDSTICK)/../data
	$(HEAVY)/python benchmarks/memory.py
	$(HEAVY)/python benchmarks/tensors.py
	$(HEAVY)/python benchmarks/boosting.py $(YARDSTICK)/../data/higgs
