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

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q
