PYTHON ?= python3
VENV ?= .venv
STRESS ?= 10
BIN = $(VENV)/bin
TOOLS = "pytest>=8,<10" "pytest-xdist==3.*" "coverage>=7.10,<8"
LINTERS = ruff==0.17.8 mypy==2.5.0

.PHONY: test test-all test-fast smoke coverage stress lint bench demo

test: $(VENV)/ready  ## a sample of the real agents' matrices, and every other test; fetches the agents once
	$(BIN)/python -m pytest -q -n 3 --sample 10 $(ARGS)

test-all: $(VENV)/ready
	$(BIN)/python -m pytest -q -n 3 $(ARGS)

test-fast: $(VENV)/ready  ## without real agents and the browser
	$(BIN)/python -m pytest -q -n 3 -m "not real" $(ARGS)

smoke: .venv-3.9/ready  ## a little of both scripts, on the oldest Python
	.venv-3.9/bin/python -m pytest -q -n 3 -m smoke $(ARGS)

coverage: .venv-3.13/ready  ## the fast tests; counting their lines takes sys.monitoring
	rm -f .coverage-lines
	COVERAGE_LINES="$(CURDIR)/.coverage-lines" PYTHONPATH="$(CURDIR)/tests/support/startup" \
		.venv-3.13/bin/python -m pytest -q -n 3 -m "not real" $(ARGS)
	.venv-3.13/bin/python tests/support/check_coverage.py .coverage-lines

stress: $(VENV)/ready  ## the seeded tests of faults and races, with STRESS times their usual cases
	STRESS=$(STRESS) $(BIN)/python -m pytest -q -n 3 -rP -m stress $(ARGS)

lint: $(VENV)/ready
	$(BIN)/python -m pip install -q $(LINTERS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict orc.py opencode_repair.py

bench: $(VENV)/ready  ## ARGS may name some of: list search file status review check scale backups export selector child screen keys tasks merge web repair
	$(BIN)/python tests/bench/run.py $(ARGS)

demo:
	$(PYTHON) tests/support/demo.py

$(VENV)/ready: Makefile
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q $(TOOLS)
	touch $@

.venv-%/ready: Makefile
	python=$$($(PYTHON) -m tests.support.programs $*) && "$$python" -m venv $(@D)
	$(@D)/bin/python -m pip install -q $(TOOLS)
	touch $@
