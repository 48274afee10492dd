PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CORE := tests/adapters/test_conformance.py tests/adapters/test_video.py tests/inputs tests/test_one_core.py \
	-k "not (moe or next or onevision or internvl or unified or mistral or pixtral or qwen2_5 or idefics)"

.PHONY: demo test test-slow test-oldest lint docs benchmark

demo: $(INSTALLED)
	$(BIN)/vlmlens run circuit --trials 8 --out results/demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal -m slow

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest -n 2 --dist worksteal $(CORE)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @biomejs/biome@2.6.12 ci --error-on-warnings

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

benchmark: $(INSTALLED)
	$(BIN)/python -m tests.benchmarks

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@

# Every package for which pyproject.toml gives a lowest version, at that version.
.venv-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	grep -oE '"[a-z-]+>=[0-9.]+' pyproject.toml | tr -d '"' | sed 's/>=/==/' > .venv-oldest/lowest.txt
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/lowest.txt --editable ".[smolvlm2,video]" pytest pytest-xdist
	touch $@
