PYTHON ?= python3
# A command that tests and benchmarks run under, such as one that cuts off the network.
WRAP ?=
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-slow soak bench lint lock minio

demo: .venv/.model
	$(WRAP) $(BIN)/rl-checkpoint demo

test: .venv/.model
	$(WRAP) $(BIN)/pytest -m 'not slow' -n 2 --dist worksteal

test-slow: .venv/.model
	$(WRAP) $(BIN)/pytest -m slow -n 2 --dist loadfile

soak: .venv/.installed
	$(WRAP) $(BIN)/pytest --soak -m soak --timeout=0 -rPfE -n 2 --dist worksteal

# PARTS names some of the benchmark's parts, and may hold its flags.
bench: .venv/.model minio
	$(WRAP) $(BIN)/python benchmarks/bench.py $(PARTS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# vLLM and verl each have an environment of their own.
.PHONY: test-engines test-vllm
test-engines: test-vllm test-verl

test-vllm: .venv-vllm/.installed .venv/.model
	$(WRAP) .venv-vllm/bin/pytest tests/vllm_env --timeout=600

.venv-vllm/.installed: tests/vllm_env/requirements.lock
	test -x .venv-vllm/bin/pip || $(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet --no-deps -r $<
	.venv-vllm/bin/pip install --quiet --no-deps --editable .
	touch $@

# The server for the S3 tests, which skip without it.
minio: .venv/minio/bin/minio

.venv/minio/bin/minio: | .venv/.installed
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/minio --override-channels --channel conda-forge \
		minio-server=2025.01.20.14.49.07

# Pins what is installed in .venv. torch loses its build tag, so that any build of that release will do.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

.venv/.installed: requirements.lock pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/.model: .venv/.installed
	$(BIN)/hf download --quiet $(MODEL) --include '*.json' --include '*.txt' --include '*.safetensors'
	touch $@

.PHONY: test-verl
test-verl: .venv-verl/.installed
	$(WRAP) .venv-verl/bin/pytest tests/verl_env

.venv-verl/.installed: tests/verl_env/requirements.lock
	test -x .venv-verl/bin/pip || $(PYTHON) -m venv .venv-verl
	.venv-verl/bin/pip install --quiet -r $<
	.venv-verl/bin/pip install --quiet --no-deps --editable .
	.venv-verl/bin/hf download --quiet $(MODEL) --include '*.json' --include '*.txt'
	touch $@
