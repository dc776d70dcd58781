PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLD_VENV := $(VENV)-oldest
DEMO := build/qwen2.5-vl.nxq

.PHONY: demo test lint test-oldest clean

demo: $(VENV)/.installed
	mkdir -p build
	$(BIN)/npucc compile example:qwen2.5-vl --target aries-rb -o $(DEMO)
	$(BIN)/npucc explain-coloring $(DEMO)
	$(BIN)/npucc verify $(DEMO) example:qwen2.5-vl

test: $(VENV)/.installed
	$(BIN)/pytest -q

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every dependency at the lower bound that pyproject.toml gives it, in an environment of its own.
test-oldest: $(OLD_VENV)/.installed
	$(OLD_VENV)/bin/pytest -q

clean:
	rm -rf build $(VENV) $(OLD_VENV)

# torch's CPU build is a tenth of the default's size. pip takes it where its sources offer it.
define create_environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -c constraints.txt "torch==2.13.0+cpu" 2>/dev/null \
		|| $(@D)/bin/pip install -q -c constraints.txt torch
endef

$(VENV)/.installed: pyproject.toml constraints.txt
	$(create_environment)
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

$(OLD_VENV)/.installed: pyproject.toml constraints.txt
	$(create_environment)
	grep -o -E '[a-z-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(@D)/oldest.txt
	$(@D)/bin/pip install -q -c $(@D)/oldest.txt -e ".[dev]"
	touch $@
