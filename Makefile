PYTHON ?= python3
# The release that CI tests. Any torch from 2.11 on will do: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/ready

# Every package, on the CPU. These tests start no Ray or server, and compile no kernel.
QUICK := tests/mlp \
	$(patsubst %,tests/kernels/test_%.py,arguments deep_gemm dense gemm mqa peer_kernels quantization router routing wgrad) \
	$(patsubst %,tests/layer/test_%.py,backward experts gate planning shared_expert weights) \
	$(patsubst %,'tests/dispatch/test_conformance.py::test_a_transport_conforms[cpu-%-2]',collective peer) \
	$(patsubst %,tests/models/test_%.py,models trainable_models) \
	$(patsubst %,tests/commands/test_%.py,serving_parts text_files train_data) \
	$(patsubst %,tests/project/test_%.py,structure surface)

.PHONY: install demo quick test lint bench

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/moe-runtime generate --ranks 2 "The capital of France is" "def fibonacci(n):"

quick: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m "not gpu and not slow and not real_model" -n 2 --dist loadfile $(QUICK) $(ARGS)

test: $(READY)
	$(BIN)/pytest $(ARGS)

# ruff's cache hides errors in a file that has not changed when a module that it imports has moved.
lint: $(READY)
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/moe-runtime bench
