PYTHON ?= python3
EXAMPLE ?= examples/smollm2.yaml
SUBMISSION ?= examples/smollm2-sst2.yaml
BIN := .venv/bin
READY := .venv/.installed
# Whole files go to one worker, since a file's tests share a stack or a server.
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: install up destroy arena test test-quick test-slow test-faults test-vllm test-gpu test-live test-browser lint bench bench-arena bench-gate bench-gpu constraints

install: $(READY)

$(READY): pyproject.toml setup.py constraints.txt $(wildcard quantize/*/*.[ch] serving/*.[ch] serving/*/*.[ch])
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Slipway needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing into .venv; the first time takes a few minutes."
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

up: $(READY)
	@PATH="$(CURDIR)/$(BIN):$$PATH" slipway up $(EXAMPLE)
	@echo 'From here: `make destroy` tears it down, and `. $(BIN)/activate` puts slipway on your PATH.'

destroy: $(READY)
	@$(BIN)/slipway destroy $(EXAMPLE)

arena: $(READY)
	@$(BIN)/python examples/arena/run.py

test: $(READY)
	$(PYTEST)

test-quick: $(READY)
	$(PYTEST) -m 'not (heavy or slow or faults or vllm or gpu or live or browser)' --ignore tests/end_to_end --ignore tests/live

test-slow: $(READY)
	$(PYTEST) -m 'slow and not faults'

test-faults: $(READY)
	$(PYTEST) --dist load -m faults tests/end_to_end
	$(PYTEST) -m faults --ignore tests/end_to_end

test-vllm: $(READY)
	PYTHON=$(BIN)/python bash tests/serving/install_vllm.sh
	$(BIN)/python -m pytest -m vllm

# This needs Chromium on the PATH, or its path in CHROMIUM.
test-browser: $(READY)
	$(BIN)/python -m pytest -m browser

# GPU_PYTHON names another environment, such as that of the serving image, with vLLM and Slipway's `dev` extra.
GPU_PYTHON ?= $(BIN)/python

test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(READY))
	$(GPU_PYTHON) -m pytest -m gpu --verbose tests/gpu

# The cluster must be named on the command line: the environment's KUBECONFIG is not enough.
# --confcutdir keeps the S3 credentials, which every other test is denied.
test-live: $(READY)
	@test "$(origin KUBECONFIG)" = "command line" -a -n "$(PLATFORM)" || { echo 'Usage: make test-live KUBECONFIG=FILE PLATFORM=FILE' >&2; exit 2; }
	SLIPWAY_LIVE_KUBECONFIG='$(KUBECONFIG)' SLIPWAY_LIVE_PLATFORM='$(PLATFORM)' SLIPWAY_LIVE_SUBMISSION='$(SUBMISSION)' SLIPWAY_LIVE_LORA='$(LORA)' \
		$(BIN)/python -m pytest -m live --confcutdir tests/live --exitfirst --capture=no --verbose --durations=0 tests/live

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.quantizer
	$(BIN)/python -m benchmarks.families
	$(BIN)/python -m benchmarks.predictor $(if $(LLAMA_CPP),--llama-cpp $(LLAMA_CPP))
	$(BIN)/python -m benchmarks.predictor_cpu
	$(BIN)/python -m benchmarks.reward_precision
	$(BIN)/python -m benchmarks.harness
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.router
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks.end_to_end
	$(BIN)/python -m benchmarks.real_size
	$(BIN)/python -m benchmarks.sharing
	$(BIN)/python -m benchmarks.gpu_hours

# ARENA_RANK names an interpreter that has the package arena-rank, whose pins conflict with Slipway's.
bench-arena: $(READY)
	$(BIN)/python -m benchmarks.arena_statistics $(if $(ARENA_RANK),--arena-rank $(ARENA_RANK))
	$(BIN)/python -m benchmarks.leaderboard

bench-gate: $(READY)
	$(BIN)/python -m benchmarks.gate

bench-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(READY))
	$(GPU_PYTHON) -m benchmarks.gpu
	$(GPU_PYTHON) -m benchmarks.reward_precision
	$(GPU_PYTHON) -m benchmarks.predictor_cpu

# Pins what is installed now.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
