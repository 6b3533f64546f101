# Needs only Python 3.11 or later. Choose one with `make PYTHON=python3.13 ...`.
PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
INSTALLED := .venv/installed

QUICK := $(addprefix tests/broker/,catalog core formats model protocols queues routing) \
	tests/raft tests/storage tests/test_docs.py tests/test_pinned_formats.py

.PHONY: run quick test lint setup

run: $(INSTALLED)
	$(BIN)/leveret dev

quick:
	$(MAKE) test TESTS='$(QUICK)'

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
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@$(BIN)/python -m compileall -q broker cluster raft storage chaos
	@touch $@
