PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
LOCK := constraints.lock
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

MIN_PYTHON := $(shell cat .python-version)
# Expands to "yes" if the interpreter $(1) exists and is recent enough.
is_supported = $(shell $(1) -c "import sys; \
	sys.version_info >= tuple(map(int, '$(MIN_PYTHON)'.split('.'))) and sys.stdout.write('yes')" 2>/dev/null)
create_venv = $(if $(call is_supported,$(PYTHON)),$(PYTHON) -m venv --clear $(VENV),$(error \
	vidinterp needs Python $(MIN_PYTHON) or later, and $(PYTHON) is older or missing. \
	Run make PYTHON=python$(MIN_PYTHON)))

# Every script is linted and type-checked, except these, which have no JSDoc types.
UNTYPED_MODULES := axis charts controls dashboard dom filmstrip forest home icons inspector keys \
	lanes link main pictures player playhead ruler saved series shell stage table \
	thumbnails timeline transport
SCRIPTS := $(filter-out $(UNTYPED_MODULES:%=vidinterp/widgets/js/%.js), \
	$(wildcard vidinterp/widgets/js/*))

.PHONY: install demo test test-quick lint lint-js upgrade

install: $(VENV)/.installed

demo: install
	$(BIN)/vidinterp demo

test: install
	$(PYTEST)

test-quick: install
	$(PYTEST) -m "not (slow or browser or network)"

lint: install lint-js
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

lint-js: node_modules/.package-lock.json
	npx biome check --error-on-warnings $(BIOME_OPTIONS) $(SCRIPTS)
	npx tsc --checkJs --noEmit --strict --target esnext --module preserve $(SCRIPTS)

upgrade:
	npm install --silent --save-dev @biomejs/biome@latest typescript@latest
	$(create_venv)
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip > $(VENV)/versions
	{ echo "# The tested versions, as constraints for pip. Written by make upgrade."; cat $(VENV)/versions; } > $(LOCK)
	touch $(VENV)/.installed

node_modules/.package-lock.json: package-lock.json
	npm ci --no-audit --no-fund

# As constraints, the pins of Linux-only packages have no effect on macOS.
$(VENV)/.installed: pyproject.toml $(LOCK) .python-version
	$(if $(call is_supported,$(BIN)/python),,$(create_venv))
	$(BIN)/pip install --quiet --constraint $(LOCK) --editable ".[dev]"
	touch $@
