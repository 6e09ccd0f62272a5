PYTHON ?= python3
VENV ?= .venv
# This environment's torch. The package itself takes a range.
TORCH ?= 2.13.0
# Each is a file in tests/versions.
VERSIONS ?= oldest colab newest
BIN := $(VENV)/bin
PYTEST := pytest -n 2 --dist loadfile --no-loadscope-reorder

# The tests start hundreds of interpreters, and each would compile hooklog anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cpu test-cuda test-quick lint browser bench gpu-check test-versions

demo: $(VENV)/.has-demo
	$(BIN)/hooklog demo

# Many tests wait for a browser or another process. Lint, and then the shorter pass, use the time that they leave.
test: browser
	$(MAKE) --no-print-directory -j 2 test-cpu lint test-cuda

test-cpu: browser
	$(BIN)/$(PYTEST)

test-cuda: $(VENV)/.has-dev
	$(BIN)/pytest --quiet --device cuda

test-quick: $(VENV)/.has-dev
	$(BIN)/$(PYTEST) -m "not slow"
	$(BIN)/$(PYTEST) -m "not slow" --device cuda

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

# ARGS go to pytest. The browser's tests need `make browser` first.
test-versions:
	@status=0; for name in $(VERSIONS); do sh tests/versions/run.sh $$name $(ARGS) || status=1; done; exit $$status

$(VENV)/.has-torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	touch $@

$(VENV)/.has-%: $(VENV)/.has-torch setup.cfg setup.py $(wildcard hooklog/*/*.[ch])
	$(BIN)/pip install --quiet torch==$(TORCH) --editable ".[$*]"
	touch $@
