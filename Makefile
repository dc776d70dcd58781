PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLD_VENV := $(VENV)-transformers4
DEMO := build/qwen2.5-vl.nxq

.PHONY: demo test lint test-transformers4 clean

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

# The oldest supported Transformers, in an environment of its own.
test-transformers4: $(OLD_VENV)/.installed
	$(OLD_VENV)/bin/pytest -q tests/models/test_vision_language.py -k qwen2_5_vl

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
	grep -v -i -E '^(transformers|huggingface.hub|tokenizers|kernels)==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install -q -c $(@D)/constraints.txt -e . transformers==4.57.6 pytest hypothesis
	touch $@
