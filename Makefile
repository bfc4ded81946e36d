PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
TOOLS = "pytest>=8,<10" "pytest-xdist==3.*" "coverage>=7.10,<8"
LINTERS = ruff==0.17.8 mypy==2.5.0

.PHONY: test test-fast coverage stress lint bench demo

test: $(VENV)/ready  ## everything; fetches the real clients once
	$(BIN)/python -m pytest -q -n 3 $(ARGS)

test-fast: $(VENV)/ready  ## without real clients and the browser
	$(BIN)/python -m pytest -q -n 3 -m "not real" $(ARGS)

coverage: $(VENV)/ready
	rm -f .coverage.*
	COVERAGE_SOURCE=$(CURDIR) COVERAGE_FILE=$(CURDIR)/.coverage \
		COVERAGE_PROCESS_START=$(CURDIR)/pyproject.toml \
		$(BIN)/python -m pytest -q -n 3 -m "not real" tests/orc tests/repair
	$(BIN)/python -m coverage combine -q
	$(BIN)/python tests/support/check_coverage.py

stress: $(VENV)/ready
	STRESS=1 $(BIN)/python -m pytest -q -n 3 -rP tests/stress tests/orc/test_store_undo.py $(ARGS)

lint: $(VENV)/ready
	$(BIN)/python -m pip install -q $(LINTERS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict orc.py opencode_repair.py

bench: $(VENV)/ready  ## ARGS may name some of: list search status check scale selector keys tasks web repair
	$(BIN)/python tests/bench/run.py $(ARGS)

demo:
	$(PYTHON) tests/support/demo.py

$(VENV)/ready: Makefile
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q $(TOOLS)
	touch $@
