VERSION := $(shell cat .python-version)
BIN := .venv/bin
PYTHON ?= $$(scripts/find-python $(VERSION))
# Outside the clone, so that PyBullet is compiled once for all clones, and anew if its recipe changes.
RECIPE := $(firstword $(shell cksum < scripts/build-pybullet))
WHEELS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/rllib-ugtc/$(VERSION)-$(shell uname -m)-$(RECIPE)
INSTALL := $(BIN)/python -m pip install

.PHONY: demo test lint dev

demo: .venv/.installed
	$(BIN)/ugtc train ugtc-ppo HopperBulletEnv-v0 --steps 1M

test: dev
	$(BIN)/python -m pytest

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

dev: .venv/.installed-dev

.venv/.installed: pyproject.toml | .venv/.python$(VERSION)
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | .venv/.python$(VERSION)
	$(INSTALL) --editable '.[dev]'
	touch .venv/.installed $@

# This also replaces a .venv of another Python.
.venv/.python$(VERSION):
	@python=$(PYTHON) && scripts/build-pybullet "$$python" "$(WHEELS)" && "$$python" -m venv --clear .venv
	$(INSTALL) --no-deps "$(WHEELS)"/pybullet-*.whl
	touch $@
