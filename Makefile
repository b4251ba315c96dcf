# Each target sets up what it needs, in a virtual environment inside the checkout.

PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
PIP = $(@D)/bin/python -m pip install --quiet --disable-pip-version-check
# Whole files to each worker, so that their fixtures are built once. Many tests wait, so two cores keep three busy.
PARALLEL = --numprocesses 3 --dist loadfile

ifeq ($(shell uname -s),Linux)
TEST_TOOLS = .venv/installed .venv-ptx/installed
else
# NVIDIA's compiler, O_DIRECT and the page cache's controls exist on Linux alone.
TEST_TOOLS = .venv/installed
LINUX_ONLY = --ignore tests/kernels/test_ptx.py --ignore tests/benchmarks --ignore tests/read \
	--ignore tests/distributed/test_shared_reads.py --ignore tests/distributed/test_hangs.py
endif

.PHONY: help demo test test-full test-oldest bytecode lint docs ptx bench bench-all gpu-check gpu-wheels

help:
	@echo 'make demo       train, save in the background, resume and compare'
	@echo 'make test       the tests; ARGS go to pytest'
	@echo 'make test-full  the same, with the long sweeps and every installed Python'
	@echo 'make test-oldest the core tests on PyTorch 2.6; needs micromamba'
	@echo 'make lint       ruff, mypy and the import contracts'
	@echo 'make docs       build the manual into site/; a broken link fails it'
	@echo 'make ptx        compile kernels/ to the PTX files in it'
	@echo 'make bench      gpuckpt against its peers and the disk; ARGS=--help lists the options'
	@echo 'make bench-all  every benchmark, with its JSON and charts in benchmark-results/'
	@echo 'make gpu-check  on a GPU: the hardware tests and the GPU benchmark, with the packages of PYTHON'
	@echo 'make gpu-wheels fetch the small packages that a GPU machine with no network may lack'

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py $(ARGS)

test: $(TEST_TOOLS) bytecode
	.venv/bin/python -m pytest $(PARALLEL) $(LINUX_ONLY) $(ARGS)

test-full: $(TEST_TOOLS) bytecode
	GPUCKPT_TEST_FULL=1 .venv/bin/python -m pytest $(PARALLEL) $(LINUX_ONLY) $(ARGS)

test-oldest: .venv-oldest/installed
	set -f; GPUCKPT_TEST_OLDEST=1 .venv-oldest/bin/python -m pytest $(PARALLEL) $$(grep -v '^#' tests/oldest.txt) $(ARGS)

# The tests start hundreds of processes, which would each compile the package where Python may not keep bytecode.
bytecode: .venv/installed
	.venv/bin/python -m compileall -q gpuckpt kernels

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict
	.venv/bin/lint-imports

docs: .venv/installed
	.venv/bin/mkdocs build --strict

ptx: .venv-ptx/installed
	.venv-ptx/bin/python tools/build_ptx.py

bench: .venv/installed
	.venv/bin/python -m benchmarks $(ARGS)

bench-all: .venv/installed
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --group bench
	.venv/bin/python -m benchmarks
	.venv/bin/python -m benchmarks.restore --scale 0.3 --json benchmark-results/restore.json
	for name in frequent background backlog objects partial less trainers accelerate dcp ranks cloud soak; do \
		.venv/bin/python -m benchmarks.$$name --json benchmark-results/$$name.json || exit; done

# No environment of its own: a GPU machine has its frameworks already, and may have no network.
gpu-check:
	$(or $(PYTHON),python3) -m benchmarks.gpu_check $(ARGS)

GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
WHEELS ?= click cramjam ml_dtypes numcodecs pytest rich xxhash

# NumPy comes as a dependency, but every framework has brought its own.
gpu-wheels:
	rm -f gpu-wheels/*.whl
	$(or $(PYTHON),python3) -m pip download --quiet --disable-pip-version-check --only-binary=:all: \
		--python-version $(GPU_PYTHON) $(foreach glibc,2014 _2_17 _2_27 _2_28,--platform manylinux$(glibc)_$(GPU_ARCH)) \
		--dest gpu-wheels $(WHEELS)
	rm -f gpu-wheels/numpy-*.whl

# pip comes last in a new environment, so one that was cut short is made again.
.venv/bin/pip .venv-demo/bin/pip .venv-ptx/bin/pip:
	$(or $(PYTHON),$(error gpuckpt needs Python 3.11 or later; name one with PYTHON=/path/to/python)) -m venv $(@:/bin/pip=)

# torchtitan's checkpointing needs none of its dependencies, which would bring gigabytes of CUDA libraries.
.venv/installed: pyproject.toml | .venv/bin/pip
	$(PIP) 'pip>=25.1'
	$(PIP) --editable . --group test --group lint --group docs
	$(PIP) --no-deps torchtitan==0.4.0 spmd_types==0.3.1
	touch $@

# The demo's own CuPy arithmetic needs the CUDA libraries of `ctk`, which a machine with only a driver lacks.
.venv-demo/installed: pyproject.toml tools/cuda_extra.py | .venv-demo/bin/pip
	$(PIP) --editable .
	extra=$$($(@D)/bin/python tools/cuda_extra.py) && \
		if [ -n "$$extra" ]; then $(PIP) --editable ".[$$extra]" "cupy-$${extra}x[ctk]"; fi
	touch $@

# The newer nvcc is here for its assembler alone. Its dependencies would replace the pinned compiler.
.venv-ptx/installed: tools/ptx-requirements.txt | .venv-ptx/bin/pip
	$(PIP) --requirement tools/ptx-requirements.txt
	$(PIP) --no-deps nvidia-cuda-nvcc==13.0.88
	touch $@

# conda-forge, since PyPI's build for Linux brings gigabytes of CUDA libraries.
.venv-oldest/bin/pip:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-oldest --override-channels --channel conda-forge \
		python=3.11 pip 'pytorch=2.6.0=cpu_generic*'

.venv-oldest/installed: pyproject.toml tools/oldest-requirements.txt | .venv-oldest/bin/pip
	$(PIP) --editable . --requirement tools/oldest-requirements.txt
	touch $@
