# Needs only Python 3.11 or later. Choose one with `make PYTHON=python3.13 ...`.
PYTHON ?= python3
WORKERS ?= 2
# Further extras of pyproject.toml to install, as in `make setup EXTRAS=proton`.
EXTRAS ?=

# With LOWEST=1, each dependency has the oldest version that pyproject.toml allows.
ifdef LOWEST
VENV := .venv/lowest
REQUIREMENTS := --editable '.[test]' --constraint $(VENV)/constraints.txt
$(VENV)/installed: $(VENV)/constraints.txt
else
VENV := .venv
REQUIREMENTS := --editable '.[dev]'
endif
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed

QUICK := $(addprefix tests/broker/,catalog core formats model protocols queues routing) \
	tests/raft tests/storage tests/test_docs.py tests/test_pinned_formats.py
# These use the libraries that the quick tests do not: the logs, HTTP, TLS and the commands.
LIBRARY_TESTS := $(addprefix tests/broker/,auth cli http node transport) tests/cluster/links \
	tests/processes/test_dev.py

.PHONY: run quick lowest test lint setup
.DEFAULT_GOAL := run

run: $(INSTALLED)
	$(BIN)/leveret dev

quick:
	$(MAKE) test TESTS='$(QUICK)'

lowest:
	$(MAKE) quick LOWEST=1 QUICK='$(QUICK) $(LIBRARY_TESTS)'

# The tests start many nodes, and each would otherwise compile the whole source again.
test: export PYTHONDONTWRITEBYTECODE :=
test: $(INSTALLED)
	$(BIN)/pytest -ra --numprocesses $(WORKERS) --dist loadgroup $(TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(INSTALLED)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Leveret needs Python 3.11 or later: try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/constraints.txt: pyproject.toml | $(BIN)/pip
	sed -n '/^dependencies = /,/^]/s/^ *"\(.*\)>=\([^,"]*\).*/\1==\2/p' pyproject.toml > $@

$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check $(REQUIREMENTS) $(EXTRAS:%=--editable '.[%]')
	@$(BIN)/python -m compileall -q broker cluster raft storage chaos
	@touch $@
