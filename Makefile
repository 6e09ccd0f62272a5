PYTHON ?= python3
VENV ?= .venv
# This environment's torch. The package itself takes a range.
TORCH ?= 2.13.0
TORCH_VERSIONS ?= 2.9.1 2.14.1
BIN := $(VENV)/bin
PYTEST := pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test lint browser bench gpu-check test-torch-versions

demo: $(VENV)/.has-demo
	$(BIN)/hooklog demo

test: lint browser
	$(BIN)/$(PYTEST)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

browser: $(VENV)/.has-dev
	@sh tests/install-browser.sh $(BIN)

bench: $(VENV)/.has-dev $(VENV)/.has-peers
	$(BIN)/python -m benchmarks.speed

# It installs nothing, so it needs no network. With no environment here it uses $(PYTHON)'s.
gpu-check:
	@$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

# Each environment takes a few GB, and is removed afterwards.
test-torch-versions: browser
	@set -e; for version in $(TORCH_VERSIONS); do \
		scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
		$(MAKE) VENV=$$scratch TORCH=$$version $$scratch/.has-dev; \
		$$scratch/bin/$(PYTEST); \
		rm -rf "$$scratch"; \
	done

$(VENV)/.has-torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	touch $@

$(VENV)/.has-%: $(VENV)/.has-torch setup.cfg setup.py $(wildcard hooklog/*/*.[ch])
	$(BIN)/pip install --quiet torch==$(TORCH) --editable ".[$*]"
	touch $@
