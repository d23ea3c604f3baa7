PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
BENCH_READY := .venv/.bench-ready
OFFLINE := build/offline

.PHONY: setup horovod demo test lint bench bench-callbacks bench-shares bench-checkpoints wheels test-gpu bench-gpu

setup: $(READY)

# torch goes first, so that nothing else pulls in another version of it.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_ARGS) -c constraints.txt torch
	$(BIN)/pip install $(PIP_ARGS) -c constraints.txt -e ".[dev]"
	touch $@

# Builds it the first time, in a few minutes. The wheel is cached.
horovod: $(READY)
	$(BIN)/python -m stoke_lightning.build_horovod $(HOROVOD_ARGS)

demo: $(READY)
	$(BIN)/python examples/digits.py

test: horovod
	$(BIN)/pytest -n 2 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BENCH_READY): $(READY)
	$(BIN)/pip install $(PIP_ARGS) -c constraints.txt -e ".[bench]"
	touch $@

bench: horovod $(BENCH_READY)
	$(BIN)/python benchmarks/compare.py $(ARGS)

bench-callbacks: $(READY)
	$(BIN)/python benchmarks/callbacks.py $(ARGS)

bench-shares: horovod
	$(BIN)/python benchmarks/shares.py $(ARGS)

bench-checkpoints: $(READY)
	$(BIN)/python benchmarks/checkpoints.py $(ARGS)

# For a GPU machine with no network. Run this one elsewhere, and copy the clone with build/wheels.
wheels: $(BENCH_READY)
	rm -rf build/wheels
	$(BIN)/python tools/wheels.py build/wheels $(ARGS)

# These use $(PYTHON) with the torch that it has, and leave its packages as they are.
$(OFFLINE): $(wildcard build/wheels/*.whl)
	rm -rf $@ && mkdir -p $@
	$(if $^,$(PYTHON) -m pip install -q --no-index --no-deps --no-compile --target $@ $^ || { rm -rf $@; exit 1; })

test-gpu bench-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/$(OFFLINE)$(if $(PYTHONPATH),:$(PYTHONPATH))

test-gpu: $(OFFLINE)
	$(PYTHON) -m pytest tests/test_gpu.py --require-gpu $(ARGS)

bench-gpu: $(OFFLINE)
	$(PYTHON) benchmarks/compare.py --accelerator cuda $(ARGS)
