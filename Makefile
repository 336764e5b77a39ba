PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist loadfile

.PHONY: run test test-quick test-gpu trials survey lint

# make run FLAGS="--tp 2"
run: .venv/.installed
	$(BIN)/python app.py --open $(FLAGS)

# One worker to a core, each with whole files, whose tests share engines and servers: make test FLAGS="tests/kernels -x"
test: .venv/.installed-dev
	$(PYTEST) $(FLAGS)

test-quick: .venv/.installed-dev
	$(PYTEST) -m "not slow and not real_weights" $(FLAGS)

# Kernels, accuracy, equal bits, Compare and the memory cap, at published shapes.
test-gpu: .venv/.installed-dev
	@test -d "$$VERGENCE_TEST_MODELS" || { echo "Set VERGENCE_TEST_MODELS: see CONTRIBUTING.md."; exit 2; }
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('These tests need a CUDA GPU.')"
	$(BIN)/python -m pytest tests/kernels tests/gpu tests/engine/test_graphs.py tests/engine/test_drafts.py $(FLAGS)

# Hard input at full size, against a server of its own: make trials FLAGS="one_8k_clip"
trials: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m trials $(FLAGS)

# Each of transformers' image-and-text architectures, tiny, against Vergence: make survey FLAGS="llava gemma3"
survey: .venv/.installed-dev
	@PYTHONPATH=tests $(BIN)/python tools/survey.py $(FLAGS)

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
