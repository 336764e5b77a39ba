PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

# make run FLAGS="--tp 2"
run: .venv/.installed
	$(BIN)/python app.py --open $(FLAGS)

# make test FLAGS="tests/kernels -x"
test: .venv/.installed-dev
	$(BIN)/python -m pytest $(FLAGS)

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
