PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# Go only builds programs for the tests here. Without optimisation and cgo, a cold build takes a third less time.
export GOFLAGS := -buildvcs=false '-gcflags=all=-N -l -dwarf=false'
export CGO_ENABLED := 0

.PHONY: demo test test-all test-long go-cache lint stubs docs release

demo: .venv/demo.stamp
	$(BIN)/ctxcert certify --demo

# Four processes, since many tests mostly wait. Those marked `alone` want every core, and run afterwards.
test:
	$(MAKE) --no-print-directory --jobs=2 .venv/dev.stamp go-cache
	$(BIN)/python -m compileall -q shared agent aggregator cli tests/support
	$(BIN)/pytest -q -n 4 --dist worksteal -m "not alone"
	$(BIN)/pytest -q -m alone

# Also the tests marked `long`, and those on PostgreSQL.
test-all:
	CTXCERT_LONG_TESTS=1 $(MAKE) --no-print-directory test

# Only the tests that `make test` leaves out as long.
test-long:
	CTXCERT_LONG_TESTS=only $(MAKE) --no-print-directory test

# With a cold cache, Go is slow to compile gRPC. Here that happens while pip installs. Tests report any failure.
go-cache:
	@cd clients/go && go build -o /dev/null ./example 2>/dev/null || true

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv/dev.stamp
	$(BIN)/python tools/generate_stubs.py python
	$(BIN)/python tools/generate_stubs.py go

# The pages in docs/reference/commands, from the commands' help.
docs: .venv/dev.stamp
	$(BIN)/python tools/generate_command_pages.py

# The wheel, the offline bundle and the Debian package, in dist/.
release: .venv/dev.stamp
	$(BIN)/python tools/build_release.py dist

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ctxcert needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/demo.stamp: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) --editable ".[demo]"
	@touch $@

.venv/dev.stamp: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) --editable ".[demo,dev]"
	@touch $@ .venv/demo.stamp
