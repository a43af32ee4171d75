PYTHON ?= python3
TASKS ?= 1000
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready

.PHONY: demo test lint format interop chaos fuzz bench

demo: $(INSTALLED)
	@$(BIN)/moot demo

# The tests start hundreds of processes, which should not each compile what they import. They also
# wait a lot, hence more workers than cores. Reordering would leave the longest tests for last.
test: $(READY)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 4 --dist loadfile --no-loadscope-reorder

interop: $(READY)
	$(BIN)/pytest -q -m interop

chaos: $(READY)
	$(BIN)/python -m tests.chaos.drive --tasks $(TASKS)

# `make fuzz TIME=600 TARGETS=cards` gives one parser ten minutes.
TIME ?= 60
fuzz: $(READY)
	@$(BIN)/python -m pip install -q -c constraints.txt -e ".[fuzz]"
	$(BIN)/python -m tests.fuzz.drive $(TIME) $(TARGETS)

containers: $(READY)
	$(BIN)/python -m tests.containers

bench: $(READY)
	$(BIN)/python -m bench.compare
	$(BIN)/python -m bench.scale
	$(BIN)/python -m bench.memory
	$(BIN)/python -m bench.files stores folder apart
	$(BIN)/python -m bench.sleepers
	$(BIN)/python -m bench.start

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python protos/compile.py --check

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Moot into .venv"
	@$(BIN)/python -m pip install -q -c constraints.txt -e .
	@touch $@

$(READY): pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Moot, its extras and the development tools into .venv"
	@$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	@touch $(INSTALLED) $@
