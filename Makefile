PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup horovod demo test lint bench bench-shares bench-checkpoints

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

bench: horovod
	$(BIN)/python benchmarks/compare.py $(ARGS)

bench-shares: horovod
	$(BIN)/python benchmarks/shares.py $(ARGS)

bench-checkpoints: $(READY)
	$(BIN)/python benchmarks/checkpoints.py $(ARGS)
