# Every target sets up what it needs. PYTHON=... picks the interpreter; ARGS=... goes to the command.
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# For the kernels' interpreter tests beside a CPU build of torch. A CUDA build brings its own version.
TRITON_BESIDE_CPU_TORCH := triton==3.6.0

.PHONY: run test test-slow test-agents test-gpu test-deployment ops lint format

run: $(VENV)/.runtime
	$(BIN)/python scripts/demo.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -m slow $(ARGS)

test-agents: $(VENV)/.agent-tests
	$(BIN)/python -m pytest -m agents tests/agents $(ARGS)

test-gpu: $(VENV)/.dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA device")'
	$(BIN)/python -m pytest -m gpu $(ARGS)

test-deployment: $(VENV)/.deployment-tests
	$(BIN)/python -m pytest -m deployment $(ARGS)

ops: $(VENV)/.runtime
	$(BIN)/python -m draftline_ops $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@# Triton names every model's file model.py, and mypy takes one module of a name at a time.
	for model in model_repository/*/1/model.py; do $(BIN)/mypy --no-error-summary "$$model" || exit; done

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(VENV)/pyvenv.cfg:
	PYTHON="$(PYTHON)" scripts/make_venv.sh $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	@echo 'Installing Draftline; the first time, torch takes some minutes'
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) $(TRITON_BESIDE_CPU_TORCH)
	$(INSTALL) --editable '.[dev]'
	@touch $@

$(VENV)/.agent-tests: $(VENV)/.dev
	$(INSTALL) --editable '.[agent-tests]'
	@touch $@

$(VENV)/.deployment-tests: $(VENV)/.dev
	$(INSTALL) --editable '.[deployment-tests]'
	@touch $@
