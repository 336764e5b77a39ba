PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-gpu lint

# make run FLAGS="--tp 2"
run: .venv/.installed
	$(BIN)/python app.py --open $(FLAGS)

# make test FLAGS="tests/kernels -x"
test: .venv/.installed-dev
	$(BIN)/python -m pytest $(FLAGS)

# Kernels, accuracy, equal bits, Compare and the memory cap, at published shapes.
test-gpu: .venv/.installed-dev
	@test -d "$$VERGENCE_TEST_MODELS" || { echo "Set VERGENCE_TEST_MODELS: see docs/architecture.md."; exit 2; }
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('These tests need a CUDA GPU.')"
	$(BIN)/python -m pytest tests/kernels tests/gpu $(FLAGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/.installed
