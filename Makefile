PYTHON ?= python3
BIN := .venv/bin
TESTS := not slow

.PHONY: install demo test test-all

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev,lenstronomy,s3]"
	touch $@

demo: install
	$(BIN)/sbi-lens simulate few-cutouts --out runs/cutouts.zarr
	$(BIN)/sbi-lens fit images runs/cutouts.zarr --out runs/cutouts
	$(BIN)/sbi-lens run demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "$(TESTS)"

test-all: TESTS :=
test-all: test
