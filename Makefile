PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALLED_FOR_SLOW := .venv/.installed-for-slow-tests
OLDEST_TORCH := $(shell sed -n 's/^ *"torch>=\([0-9.]*\).*/\1/p' pyproject.toml)

.PHONY: demo test test-slow test-recipes test-device test-oldest-torch gpu check screenshots bench

demo: $(INSTALLED)  ## Train on the bundled digits. Leaving early (exit code 75) is no error.
	$(BIN)/tui-trainer demo || [ $$? -eq 75 ]

test: $(INSTALLED)
	$(BIN)/pytest -m "not slow" -n 2 --dist worksteal

test-slow: $(INSTALLED_FOR_SLOW)  ## Downloads distilgpt2.
	$(BIN)/pytest -m slow -n 2 --dist worksteal --ignore tests/recipes

test-recipes: .venv-recipes/.installed  ## Downloads three models.
	.venv-recipes/bin/pytest tests/recipes -n 2 --dist worksteal
	.venv-recipes/bin/pytest tests/device --device standin -n 2 -k "lora or timm or detection"  # test-device skips these

test-device: $(INSTALLED_FOR_SLOW)  ## The GPU's path, on a stand-in for one.
	$(BIN)/pytest tests/device --device standin -n 2 --dist worksteal

gpu: $(INSTALLED)  ## The same on a real GPU, and the benchmark. For another kind: make gpu DEVICE=xpu
	scripts/gpu_report.sh $(DEVICE)

test-oldest-torch: .venv-oldest-torch/.installed  ## The quick tests, and `devices: 2`.
	.venv-oldest-torch/bin/pytest -m "not slow" -n 2 --dist worksteal
	.venv-oldest-torch/bin/pytest -m slow -n 2 --dist worksteal tests/launch/distributed/test_devices.py

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

screenshots: $(INSTALLED)
	$(BIN)/python scripts/screenshots.py
	$(BIN)/python scripts/screenshots.py gan

bench: .venv-bench/.installed  ## Or some of them: make bench ONLY="small save --rounds 3"
	.venv-bench/bin/python -m benchmarks $(ONLY)

.venv-bench/.installed: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --constraint constraints.txt --editable ".[tensorboard,optuna]" --requirement benchmarks/requirements.txt
	touch $@

.venv-oldest-torch/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-oldest-torch
	sed 's/^torch==.*/torch==$(OLDEST_TORCH)/' constraints.txt > .venv-oldest-torch/constraints.txt
	.venv-oldest-torch/bin/pip install --quiet --constraint .venv-oldest-torch/constraints.txt --editable ".[dev]"
	touch $@

.venv-recipes/.installed: pyproject.toml tests/recipes/requirements.txt
	$(PYTHON) -m venv .venv-recipes
	.venv-recipes/bin/pip install --quiet --editable ".[dev]" --requirement tests/recipes/requirements.txt
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(INSTALLED_FOR_SLOW): $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[slow-tests]"
	$(BIN)/pip install --quiet --no-deps timm  # its schedulers need no torchvision, which must match the build of torch
	touch $@
