PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint stubs

demo: .venv/demo.stamp
	$(BIN)/ctxcert certify --demo

# Engines want the processor to themselves; the other tests mostly wait, so they run side by side.
test: .venv/dev.stamp
	$(BIN)/python -m compileall -q shared agent aggregator cli
	$(BIN)/pytest -q -n 4 -m "not engine"
	$(BIN)/pytest -q -m engine

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv/dev.stamp
	$(BIN)/python tools/generate_stubs.py python
	$(BIN)/python tools/generate_stubs.py go

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ctxcert needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/demo.stamp: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) --editable ".[demo]"
	@touch $@

.venv/dev.stamp: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) --editable ".[demo,dev]"
	@touch $@ .venv/demo.stamp
