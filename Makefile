# Each target sets up all that it needs, in a virtual environment inside the checkout.
PYTHON ?= python3
TORCH ?= 2.13.0
OUT ?= build/gpu-check
CARD =

VENV := .venv-$(TORCH)
BIN := $(VENV)/bin
ifeq ($(CARD),simulated)
ON_CARD := $(BIN)/python tests/simulated_card/run.py
else ifneq ($(CARD),)
$(error CARD is "$(CARD)". Give CARD=simulated, or leave it out)
endif
LAUNCH := $(ON_CARD) $(BIN)/torchrun --standalone --nproc-per-node 2
# Several files at a time, since ranks spend much of a test waiting. A file's tests share their ranks.
PYTEST := $(BIN)/python -m pytest -p support.tiers --dist loadfile --no-loadscope-reorder
# What only the long tier puts on its path: a folder for each file in requirements/.
SIDE := $(filter-out newest-torch,$(basename $(notdir $(wildcard requirements/*.txt))))
FOR_LONG := $(SIDE:%=$(VENV)/%/.installed)
CPP := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo demo-chaos preference finetune test test-long test-all chaos tsan fuzz soak huge bench bench-recovery lint format cuda-build gpu-check clean
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo compiled
	$(LAUNCH) examples/digits.py $(ARGS)

demo-chaos: $(VENV)/.has-demo compiled
	$(ON_CARD) $(BIN)/python -m bucketred run --standalone --nproc-per-node 2 \
		examples/digits_chaos.py $(ARGS)

preference: $(VENV)/.has-examples compiled
	$(LAUNCH) examples/preference.py $(ARGS)

finetune: $(VENV)/.has-transformers compiled
	$(LAUNCH) -m bucketred.patch examples/finetune.py --deepspeed examples/ds_config.json \
		--output_dir build/finetuned $(ARGS)

# The two together are the whole suite. tests/support/tiers.py divides it.
test: $(VENV)/.has-test compiled
	$(PYTEST) -n 2 --tier=quick $(ARGS)

test-long: $(VENV)/.has-test $(FOR_LONG) compiled
	$(PYTEST) -n 2 --tier=long $(ARGS)

# Both in one run. Two workers would leave two cores idle for a quarter of it.
test-all: $(VENV)/.has-test $(FOR_LONG) compiled
	$(PYTEST) -n 3 $(ARGS)

# What the tests of lost ranks do, at length. The partitions need a network of their own to cut.
chaos: $(VENV)/.has-test compiled
	cd tests && ../$(BIN)/python -m unit.test_protocol
	cd tests && unshare --user --map-root-user --net ../$(BIN)/python -m support.chaos $(ARGS)

tsan: $(VENV)/.has-test compiled
	cd tests && ../$(BIN)/python -m support.sanitizers threads weakened extension

fuzz: $(VENV)/.has-test $(VENV)/.has-fuzz compiled
	cd tests && ../$(BIN)/python -m support.sanitizers decoders checkpoints

# At length on two ranks, then on eight, then on two hosts that are network namespaces.
soak: $(VENV)/.has-test compiled
	cd tests && ../$(BIN)/python -m support.soak $(ARGS)
	cd tests && ../$(BIN)/python -m support.soak --ranks 8 --rounds 200 --samples 1 --kinds plain stage3
	cd tests && unshare --user --map-root-user --net \
		../$(BIN)/python -m support.soak --delay 2 --ranks 4 --rounds 400 --samples 2

huge: $(VENV)/.has-test compiled
	cd tests && ../$(BIN)/python -m support.huge $(ARGS)

bench: $(VENV)/.has-demo compiled
	$(BIN)/python -m bucketred.bench $(ARGS)

bench-recovery: $(VENV)/.has-demo $(VENV)/torchft/.installed compiled
	PYTHONPATH=$(VENV)/torchft $(BIN)/python bench/recovery.py $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd tests && ../$(BIN)/python -m support.layers
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/.has-lint
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

# Compiles all C++ and CUDA against the newest torch, with warnings as errors. It needs no GPU.
cuda-build: $(VENV)/.has-demo build/newest-torch/.installed
	PYTHONPATH=build/newest-torch:python/bucketred $(BIN)/python -m _build build/cuda

ifeq ($(CARD),simulated)
gpu-check: $(VENV)/.has-test compiled
	SIMULATED_CARDS=1 $(ON_CARD) $(BIN)/python tests/gpu_check --out "$(OUT)" $(ARGS)
else
# Installs nothing: it uses $(PYTHON) and the torch that is there.
gpu-check:
	$(PYTHON) tests/gpu_check --out "$(OUT)" $(ARGS)
endif

clean:
	rm -rf .venv-* build dist python/*.egg-info

# For .ci/run: enough to compile, and then all that its checks need.
.PHONY: venv installed
venv: $(VENV)/.has-demo
installed: $(VENV)/.has-lint $(VENV)/.has-test $(FOR_LONG) build/newest-torch/.installed

# Once, before any rank starts, so that nobody's timeout runs meanwhile.
.PHONY: compiled
compiled: | $(VENV)/.has-demo
	$(BIN)/python -c 'import bucketred'

# torch goes first and pinned, or pip would choose its newest and largest build.
$(VENV)/.ready:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	touch $@

$(VENV)/.has-%: $(VENV)/.ready pyproject.toml
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# Only the tests that need such a folder put it on their path. Each file lists all that is imported,
# since with dependencies pip would fetch another torch.
$(VENV)/%/.installed: requirements/%.txt | $(VENV)/.ready
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@

# torchft, for bench/recovery.py to compare with. Even with its telemetry off it imports OpenTelemetry,
# by names that later releases have dropped. That comes with its dependencies, which have no torch.
$(VENV)/torchft/.installed: | $(VENV)/.ready
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(@D) \
		opentelemetry-exporter-otlp-proto-http==1.39.1
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) torchft==0.2.0
	touch $@

build/newest-torch/.installed: requirements/newest-torch.txt | $(VENV)/.ready
	rm -rf $(@D) build/cuda
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@
