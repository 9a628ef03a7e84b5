PYTHON ?= python3
# The first of these that is Python 3.12 or later. pyenv keeps its inactive versions off the PATH.
NEWER_PYTHON ?= $(firstword $(shell \
	for python in python3 python3.12 python3.13 "$$(pyenv root 2>/dev/null)"/versions/3.*/bin/python; \
	do "$$python" -c 'import sys; sys.version_info >= (3, 12) and print(sys.executable)'; \
	done 2>/dev/null))
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --use-pep517
# Modules are compiled once, when first imported, and not all at installation or at every start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-install soak docs lock

demo: $(VENV)/runtime.stamp
	$(BIN)/python -m pert_jax.train --config=configs/tiny.py

test: SELECTION = -m 'not slow'
test test-all: $(VENV)/development.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses=2 --dist=worksteal $(SELECTION)

# What `pip install .` gives today: nothing is pinned, and the checkout is out of reach.
test-install:
	@test -n "$(NEWER_PYTHON)" || \
		{ echo "This needs Python 3.12 or later. Name one: make $@ NEWER_PYTHON=PATH" >&2; exit 1; }
	tests/fresh_install.sh "$(NEWER_PYTHON)"

soak: $(VENV)/runtime.stamp
	$(BIN)/python tests/soak.py

docs: $(VENV)/runtime.stamp
	$(BIN)/python -m pert_jax.settings.reference docs/config.md

# Pins what pyproject.toml asks for, on every platform and Python from 3.11. It needs uv.
lock:
	uv pip compile --quiet --universal --python-version=3.11 --no-annotate \
		--custom-compile-command='make lock' pyproject.toml --output-file=requirements.txt

$(VENV)/runtime.stamp: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"pert_jax needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -r requirements.txt
	$(INSTALL) --no-deps --editable .
	@touch $@

$(VENV)/development.stamp: $(VENV)/runtime.stamp requirements-dev.txt
	$(INSTALL) -r requirements-dev.txt
	@touch $@
