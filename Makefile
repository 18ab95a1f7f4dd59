PYTHON ?= python3
# The release that CI tests. Any torch from 2.11 on will do: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/ready

.PHONY: install demo test lint bench

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/moe-runtime generate --ranks 2 "The capital of France is" "def fibonacci(n):"

test: $(READY)
	$(BIN)/pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/moe-runtime bench
