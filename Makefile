PYTHON ?= python3
# A command that tests and benchmarks run under, such as one that cuts off the network.
WRAP ?=
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# In CI, pytest would otherwise bury the names of failed tests under their whole messages.
SUMMARY := --force-short-summary
# The tests start hundreds of processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-sandbox soak bench lint lock minio azurite test-install

demo: .venv/.model
	$(WRAP) $(BIN)/rl-checkpoint demo

test: .venv/.model
	$(WRAP) $(BIN)/pytest $(SUMMARY) -m 'not slow' -n 2 --dist worksteal

test-slow: .venv/.model
	$(WRAP) $(BIN)/pytest $(SUMMARY) -m slow -n 2 --dist loadfile

# The GRPO example on a real shell. It trains three whole jobs, so `test-slow` has a version without a model.
test-sandbox: .venv/.model
	$(WRAP) $(BIN)/pytest tests/sandbox_env

# The installs need the package index, so the tests themselves put WRAP before each program that serves.
test-install: .venv/.installed
	WRAP='$(WRAP)' $(BIN)/pytest tests/install_env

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

# vLLM, SGLang, TRL on vLLM, verl and the oldest libraries each have an environment of their own.
.PHONY: test-engines test-clients test-vision test-vllm test-vllm-quick test-vllm-oldest test-sglang test-trl test-verl test-oldest test-newest
test-engines: test-vllm test-clients test-vision test-vllm-oldest test-sglang test-trl test-verl
ENGINE_TESTS = $(WRAP) $(<D)/bin/python -m pytest --timeout=900

test-vllm: .venv-vllm/.installed .venv/.model
	$(ENGINE_TESTS) tests/vllm_env/v2
	$(ENGINE_TESTS) tests/vllm_env/v1
	$(ENGINE_TESTS) tests/vllm_env/replies

test-vllm-quick: .venv-vllm/.installed
	$(ENGINE_TESTS) tests/vllm_env/v2 -k TestWithNoProcessor
	$(ENGINE_TESTS) tests/vllm_env/replies -k quick

# The tests run beside vLLM, and start the public clients from an environment of their own.
test-clients: .venv-vllm/.installed .venv-clients/.installed
	$(ENGINE_TESTS) tests/clients_env

test-vision: .venv-vision/.installed
	$(ENGINE_TESTS) tests/vision_env

# That release has no label for its weights, and no --enable-scale-out for the gateway's chats.
test-vllm-oldest: .venv-vllm-oldest/.installed .venv/.model
	$(ENGINE_TESTS) tests/vllm_env/v1 -k 'not test_vllm_weights and not test_vllm_gateway'

test-sglang: .venv-sglang/.installed
	$(ENGINE_TESTS) tests/sglang_env

# slime is on no package index, so SLIME names a checkout of it, and CI does not run this.
.PHONY: test-slime
test-slime: .venv-slime/.installed
	@test -f "$(SLIME)/train.py" || { echo "usage: make test-slime SLIME=path/to/checkout"; exit 2; }
	PYTHONPATH="$(abspath $(SLIME))" $(ENGINE_TESTS) tests/slime_env

.venv-slime/.installed: tests/slime_env/requirements.lock .venv-sglang/.installed
	$(ON_TOP_OF_VLLM)
	echo $(CURDIR)/.venv-sglang/$(SITE) > $(@D)/$(SITE)/sglang_env.pth

test-trl: .venv-trl/.installed .venv/.model
	$(ENGINE_TESTS) tests/trl_env

test-verl: .venv-verl/.installed .venv/.model
	$(ENGINE_TESTS) tests/verl_env

# These run a trainer's own clients through the gateway. SkyRL and prime-rl need Python 3.12.
.PHONY: test-skyrl test-areal test-prime
FROM_CONDA = test -x $(@D)/bin/pip || micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) \
	--override-channels --channel conda-forge python=3.12 pip

test-skyrl: .venv-skyrl/.installed .venv-vllm/.installed
	$(ENGINE_TESTS) tests/skyrl_env

test-areal: .venv-areal/.installed
	$(ENGINE_TESTS) tests/areal_env

# PRIME_RL is the path of a checkout, since prime-rl is on no package index.
test-prime: $(if $(PRIME_RL),.venv-prime/.installed)
	@test -d "$(PRIME_RL)/src/prime_rl" || { echo 'set PRIME_RL to the path of a checkout of prime-rl'; exit 1; }
	PYTHONPATH=$(abspath $(PRIME_RL))/src:$(abspath $(PRIME_RL))/packages/prime-rl-configs/src \
		$(ENGINE_TESTS) tests/prime_env

.venv-skyrl/.installed: tests/skyrl_env/requirements.lock
	$(FROM_CONDA) 'pytorch=2.13.0=cpu*'
	$(INSTALL)

.venv-prime/.installed: tests/prime_env/requirements.lock
	$(FROM_CONDA)
	$(INSTALL)

.venv-areal/.installed: tests/areal_env/requirements.lock .venv-sglang/.installed
	$(ON_TOP_OF_VLLM)
	echo $(CURDIR)/.venv-sglang/$(SITE) > $(@D)/$(SITE)/sglang_env.pth

# It leaves out what needs TRL, TransferQueue, SWE-ReX or loky, whose lower bounds are the versions in requirements.lock,
# and what the oldest libraries cannot do themselves: run `datasets`, and train with FSDP2 on a CPU.
test-oldest: .venv-oldest/.installed .venv/.model minio
	$(WRAP) .venv-oldest/bin/pytest -n 2 --dist loadfile --ignore tests/trainers/test_trl.py \
		--ignore tests/cluster/test_transferqueue_sink.py --ignore tests/rollouts/test_real_shell.py \
		-k "not in_a_process_may and not trl and not TransferQueue and not shard_by_shard \
		and (not test_torchrun or refused_by_name)"

# It takes whatever the package index has today.
test-newest: .venv/.installed
	$(BIN)/uv pip compile --quiet pyproject.toml --extra verl --extra vllm > /dev/null
	rm -rf .venv/newest
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --dest .venv/newest vllm
	$(WRAP) $(BIN)/pytest tests/vllm_env/newest

define INSTALL
test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
$(@D)/bin/pip install --quiet --no-compile --no-deps -r $< --editable .
touch $@
endef
SITE = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('purelib', 'venv', {'base': '.'}))")
define ON_TOP_OF_VLLM
$(INSTALL)
echo $(CURDIR)/.venv-vllm/$(SITE) > $(@D)/$(SITE)/vllm_env.pth
endef

.venv-%/.installed: tests/%_env/requirements.lock
	$(INSTALL)

.venv-sglang/.installed: tests/sglang_env/requirements.lock .venv-vllm/.installed
	$(ON_TOP_OF_VLLM)

.venv-vision/.installed: tests/vision_env/requirements.lock .venv-vllm/.installed
	$(ON_TOP_OF_VLLM)

.venv-trl/.installed: tests/trl_env/requirements.lock .venv-vllm/.installed
	$(ON_TOP_OF_VLLM)

.venv-vllm-oldest/.installed: tests/vllm_env/oldest.lock .venv-vllm/.installed
	$(ON_TOP_OF_VLLM)

# The server for the S3 tests, which skip without it.
minio: .venv/minio/bin/minio

.venv/minio/bin/minio: | .venv/.installed
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/minio --override-channels --channel conda-forge \
		minio-server=2025.01.20.14.49.07

# The server for the Azure tests, which skip without it.
azurite: .venv/azurite/node_modules/.bin/azurite-blob

.venv/azurite/node_modules/.bin/azurite-blob: | .venv/.installed
	npm install --silent --ignore-scripts --prefix .venv/azurite azurite@3.37.0

# Pins what is installed in .venv. torch loses its build tag, so that any build of that release will do.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

.venv/.installed: requirements.lock pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/.model: .venv/.installed
	$(BIN)/hf download --quiet $(MODEL) --include '*.json' --include '*.txt' --include '*.md' --include '*.safetensors'
	touch $@
