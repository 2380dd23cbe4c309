# `make demo` and `make test` create .venv on first use. To choose the build of torch:
#   make demo TORCH='torch --index-url https://download.pytorch.org/whl/cpu'
TORCH ?= torch
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test gpu lint api install

demo: install
	$(BIN)/python train.py fit --config configs/examples/demo.yaml
	@echo "Open the dashboard: $(BIN)/tensorboard --logdir runs --samples_per_plugin images=100"

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# On a machine with GPUs: the tests that a device can fail, then a table even if one has.
gpu: install
	$(BIN)/python -m pytest -q -n 4 --dist loadfile --accelerator cuda tests/conv tests/gp \
		$(addprefix tests/families/test_,deterministic.py one_device.py steps.py two_ranks.py); \
	failed=$$?; $(BIN)/python -m benchmarks.device_report --minutes 5 && exit $$failed

api: install
	$(BIN)/python -m docs.make_api

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(TORCH)
	$(BIN)/pip install --editable '.[dev]'
	touch $@
