PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest
CLUSTER := $(BIN)/python -m tests.rigs.cluster test
GATES := DRAPartitionableDevices,DRAConsumableCapacity,DRADeviceTaints,ResourceHealthStatus
NO_DRA := --feature-gates DynamicResourceAllocation=false --runtime-config resource.k8s.io/v1beta1=false
KERNEL := $(BIN)/python -m tests.rigs.kernel test --timeout 2400
DRIVER := $(BIN)/python -m tests.rigs.driver test
BENCH_DRIVER ?= $(DRIVER) --keep-network --
GUEST_PYTEST := env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest
PROTOC := $(BIN)/python -m grpc_tools.protoc -I. protos/*.proto
LOCK := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate

.PHONY: demo test test-fast test-chart test-driver test-kernel test-cluster test-gpu test-crashes
.PHONY: kernel-bytecode kernel-suite kernel-older kernel-boots bench bench-reactions soak lint protos lock clean

demo: $(VENV)/.run  ## Show the daemon at work on a simulated node
	@$(BIN)/gpu-dra demo

# The slow tiers spend much of their time waiting, so they run side by side, longest part first.
test:  ## Run every tier of tests that this machine can
	@$(MAKE) --jobs=1 test-fast test-chart test-gpu
	@$(MAKE) --jobs=2 --output-sync=line kernel-suite test-cluster test-driver kernel-older kernel-boots

test-fast: $(VENV)/.dev
	$(PYTEST) --numprocesses 4 tests/unit tests/scenario

test-chart: $(VENV)/.dev
	$(PYTEST) tests/chart

test-driver: $(VENV)/.dev
	$(DRIVER) -- $(PYTEST) tests/driver

test-kernel: kernel-suite kernel-older kernel-boots

# Python is slow under emulation, so its bytecode is made here first.
kernel-bytecode: $(VENV)/.dev
	@$(BIN)/python -m compileall -q plugin cdi protos tests/kernel
	@PYTHONDONTWRITEBYTECODE= $(GUEST_PYTEST) --collect-only tests/kernel >/dev/null

kernel-suite: kernel-bytecode
	$(KERNEL) --audio 0 --iommufd -- $(GUEST_PYTEST) tests/kernel --ignore tests/kernel/boots

kernel-older: kernel-bytecode
	$(KERNEL) --audio 0 --kernel 6.1 -- $(GUEST_PYTEST) tests/kernel -k "TestHangs and not go_back"

kernel-boots: kernel-bytecode
	$(KERNEL) --gpus 8 --vfio-ids -- $(GUEST_PYTEST) tests/kernel/boots/test_vfio_ids.py
	$(KERNEL) --gpus 2 --no-iommu -- $(GUEST_PYTEST) tests/kernel/boots/test_no_iommu.py

test-cluster: $(VENV)/.dev
	$(CLUSTER) --build-image --kubernetes 1.34 -- $(PYTEST) tests/cluster --ignore tests/cluster/variants
	$(CLUSTER) --build-image --kubernetes 1.34 --feature-gates $(GATES) -- $(PYTEST) tests/cluster/variants/test_gates_on.py
	$(CLUSTER) --kubernetes 1.32 -- $(PYTEST) tests/cluster/test_dra.py -k smoke
	$(CLUSTER) --build-image --kubernetes 1.32 $(NO_DRA) -- $(PYTEST) tests/cluster/variants/test_no_dra.py

test-gpu: $(VENV)/.dev
	$(PYTEST) tests/gpu

test-crashes: $(VENV)/.dev  ## Kill the daemon at every step; test-fast does so at a share of them
	ALL_CRASHES=1 $(PYTEST) --numprocesses 3 tests/scenario/test_crashes.py

# The cluster's network has no way out, so the driver rig is first run outside it to fill its cache.
bench: $(VENV)/.dev  ## Measure a plugin; see docs/performance.md for ARGS
	@$(BIN)/python -m compileall -q plugin cdi protos
	$(BENCH_DRIVER) true
	$(CLUSTER) --control-plane-only --feature-gates DRAPartitionableDevices -- \
		$(BENCH_DRIVER) $(BIN)/python -m tests.rigs.bench $(ARGS)

bench-reactions: $(VENV)/.dev  ## Time how soon the daemon follows changes on a simulated node
	$(BIN)/python -m tests.rigs.reactions

soak: $(VENV)/.dev  ## Run 10,000 claims through one daemon, and check that nothing grows
	$(BIN)/python -m tests.rigs.soak

lint: $(VENV)/.dev  ## Check style, types, the direction of imports, and that the stubs are current
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
		$(PROTOC) --python_out=$$fresh --pyi_out=$$fresh && \
		diff -r -x '*.proto' -x '__*' $$fresh/protos protos || \
		{ echo 'The stubs in protos/ are stale; run `make protos`.'; exit 1; }

protos: $(VENV)/.dev  ## Regenerate the stubs from the .proto files
	$(PROTOC) --python_out=. --pyi_out=.

lock:  ## Pin the dependencies in pyproject.toml; needs uv
	$(LOCK) pyproject.toml -o requirements.txt
	$(LOCK) --group dev -c requirements.txt -o requirements-dev.txt

clean:
	rm -rf $(VENV) dist .*_cache .hypothesis

$(VENV)/.run: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.run requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	@touch $@
