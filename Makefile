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
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

# On a machine with GPUs. The scaling benchmark finds or downloads CIFAR-10 in LIT_PSO_DATA.
gpu: install
	$(BIN)/python -m pytest -q --accelerator cuda
	$(BIN)/python -m benchmarks.trainer_overhead
	$(BIN)/python -m benchmarks.conv_speed
	$(BIN)/python -m benchmarks.device_scaling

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
