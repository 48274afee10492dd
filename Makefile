PYTHON ?= python3
WHEELS ?= wheels
DEVICE ?= cuda
BIN := .venv/bin
INSTALLED := .venv/.installed
LOWEST := grep -oE '"[a-z-]+>=[0-9.]+' pyproject.toml | tr -d '"' | sed 's/>=/==/'
# PaliGemma 2 needs a newer transformers to be compared with, a rotated video a newer av, and an autoencoder sae-lens.
CORE := tests/adapters/test_conformance.py tests/adapters/test_video.py tests/inputs tests/test_one_core.py \
	-k "not (moe or next or onevision or internvl or unified or mistral or pixtral or qwen2_5 or idefics \
	or paligemma2 or rotation or was_learned)"

.PHONY: demo test test-slow test-oldest lint docs benchmark wheels gpu gpu-small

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

# For a machine with no network: run this on another, with the same version of Python, and copy the folder.
wheels:
	mkdir -p $(WHEELS) && $(LOWEST) > $(WHEELS)/lowest.txt
	$(PYTHON) -m pip wheel --quiet --constraint $(WHEELS)/lowest.txt --wheel-dir $(WHEELS) . hatchling pytest
	rm -f $(addprefix $(WHEELS)/,vlmlens-* torch-* torchvision-* triton-* nvidia_* cuda_*)

gpu: .venv-gpu/.installed
	$(call on_a_device,.venv-gpu/bin/python,$(DEVICE))

gpu-small: $(INSTALLED)
	$(call on_a_device,$(BIN)/python,cpu)

# The benchmark runs even if a test fails, since time on a GPU is scarce.
on_a_device = export HF_HUB_OFFLINE=1 VLMLENS_DEVICE=$(2); $(1) -m pytest -q tests/gpu; status=$$?; \
	$(1) -m tests.benchmarks --device $(2) gpu && exit $$status

# It sees the machine's own torch and transformers, and gets from the wheels only what they lack.
.venv-gpu/.installed: pyproject.toml
	$(PYTHON) -m venv --clear --without-pip .venv-gpu
	$(PYTHON) -c "import site; print(*site.getsitepackages(), sep='\n')" > "$$(echo .venv-gpu/lib/*/site-packages)/machine.pth"
	.venv-gpu/bin/python -m pip install --quiet --no-compile $(if $(wildcard $(WHEELS)),--no-index --find-links $(WHEELS)) . pytest
	touch $@

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@

# Every package for which pyproject.toml gives a lowest version, at that version.
.venv-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	$(LOWEST) > .venv-oldest/lowest.txt
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/lowest.txt --editable ".[smolvlm2,video]" pytest pytest-xdist
	touch $@
