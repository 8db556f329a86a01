PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test
install: .venv/installed

# In the default editable mode, any folder called vaeclip in the working directory would hide the package from Ray.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]" --config-settings editable_mode=compat
	touch $@

demo: install
	$(BIN)/vaeclip demo

# Most tests wait on one core for a process to start, so two files run at once. Idle OpenMP threads would only spin.
test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder
