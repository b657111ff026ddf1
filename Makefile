# Each target sets up the environment it needs, and leaves your own .venv alone.
PYTHON ?= python3
PYTEST_ARGS ?= -n auto
DEMO_STEPS ?= 20
PLATFORMS ?=
GPU_EXTRA ?= cuda

DEMO_ENV := .venv-demo
TEST_ENV := .venv-test
GPU_ENV := .venv-gpu-$(GPU_EXTRA)
CUDA_ENVS := .venv-cuda .venv-cuda13
MODELS_ENV := .venv-models
CUDA_SOURCES := $(CURDIR)/build/cuda-sources
DEMO_GOLDEN := build/demo/training.json
TOO_OLD := exactgrad needs Python 3.11 or later: try make PYTHON=python3.11

.PHONY: help demo test lint check-cuda check-models check-torch check-operators check-cluster check-page check-package platforms certificates gpu clean

help:
	@echo "make demo             verify the bundled goldens, pin a short training run, replay it on numpy"
	@echo "make test             run the tests"
	@echo "make lint             run ruff and mypy"
	@echo "make check-cuda       run the CUDA kernels on the host with g++, read their PTX, resolve the extras; needs no GPU"
	@echo "make check-models     download SmolLM2-135M and distilgpt2, and check them against PyTorch and their goldens"
	@echo "make check-torch      run PyTorch's operations, models and scripts on our arithmetic"
	@echo "make check-operators  run PyTorch's own samples of every operator, forward and backward"
	@echo "make check-cluster    train, verify and prove on real Dask workers, and kill some of them"
	@echo "make check-page       step through the page of lessons in headless Chromium"
	@echo "make check-package    install the wheel and the git URL, and verify outside the checkout"
	@echo "make platforms        write the goldens on other CPUs and versions; PLATFORMS='s390x wasm' chooses"
	@echo "make certificates     prove again whatever is stale in docs/certificates"
	@echo "make gpu              all that needs a real GPU: goldens, tests, sweeps, cuBLAS as a peer, and its tensor cores"
	@echo "make clean            remove what the targets above wrote"

demo: $(DEMO_ENV)/installed
	$(DEMO_ENV)/bin/exactgrad verify
	@mkdir -p $(dir $(DEMO_GOLDEN)) && rm -f $(DEMO_GOLDEN)
	$(DEMO_ENV)/bin/exactgrad train golden/corpus.txt --steps $(DEMO_STEPS) --golden $(DEMO_GOLDEN)
	$(DEMO_ENV)/bin/exactgrad verify $(DEMO_GOLDEN) --data golden/corpus.txt --backend numpy

test: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python -m pytest $(PYTEST_ARGS)

lint: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/ruff check
	$(TEST_ENV)/bin/ruff format --check
	$(TEST_ENV)/bin/mypy

# The first run leaves every source that it loads for the second to compile.
check-cuda: export CUDA_SHIM_SOURCES := $(CUDA_SOURCES)
check-cuda: $(TEST_ENV)/installed $(CUDA_ENVS:=/checkers)
	rm -rf "$(CUDA_SOURCES)"
	$(TEST_ENV)/bin/python -m pytest $(PYTEST_ARGS) --cuda=shim -m cuda tests/test_goldens.py tests/backends tests/cuda
	.venv-cuda/bin/python -m pytest $(PYTEST_ARGS) --noconftest tests/cuda/check_ptx.py tests/cuda/check_cupy.py
	.venv-cuda13/bin/python -m pytest $(PYTEST_ARGS) --noconftest tests/cuda/check_*.py

# One process: the binary64 gradient of SmolLM2 alone takes over 2 GB.
check-models: export HF_HUB_DISABLE_PROGRESS_BARS := 1
check-models: $(MODELS_ENV)/peers
	$(MODELS_ENV)/bin/python -m pytest -rP tests/real

check-torch: $(MODELS_ENV)/peers
	$(MODELS_ENV)/bin/python -m pytest $(PYTEST_ARGS) tests/bridge

check-operators: $(MODELS_ENV)/peers
	$(MODELS_ENV)/bin/python -m pytest tests/operators

check-cluster: $(TEST_ENV)/dask
	$(TEST_ENV)/bin/python -m pytest tests/cluster

check-page: $(TEST_ENV)/selenium
	$(TEST_ENV)/bin/python -m pytest tests/page

check-package: $(TEST_ENV)/installed
	bash .ci/check-package $(TEST_ENV)/bin/python

platforms: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python .ci/platforms/run.py $(PLATFORMS)

certificates: $(TEST_ENV)/installed
	for file in docs/certificates/*.json; do $(TEST_ENV)/bin/exactgrad prove --refresh $$file || exit; done

# The sweeps come last because they take longest; run it again, and they go on where they stopped.
gpu: $(GPU_ENV)/installed $(MODELS_ENV)/peers
	$(GPU_ENV)/bin/python -m pip install --quiet --disable-pip-version-check 'cupy-cuda$(if $(filter cuda13,$(GPU_EXTRA)),13,12)x[ctk]'
	@mkdir -p build/gpu
	$(GPU_ENV)/bin/exactgrad verify --backend cuda
	$(GPU_ENV)/bin/python -m pytest --cuda=gpu -m cuda tests/backends tests/ops
	$(GPU_ENV)/bin/exactgrad bench matmul --backend cuda
	$(MODELS_ENV)/bin/python tests/cuda/compare_tensor_cores.py
	$(GPU_ENV)/bin/exactgrad prove --backend cuda matmul:mma matmul:fma dot:fma --out build/gpu/orders.json
	$(GPU_ENV)/bin/exactgrad prove --backend cuda --exhaustive --out build/gpu/certificate.json

clean:
	rm -rf $(DEMO_ENV) $(TEST_ENV) .venv-gpu* $(CUDA_ENVS) $(MODELS_ENV) build

# The installs are editable, so only a change to pyproject.toml calls for another.
$(TEST_ENV)/installed: EXTRAS := [dev]
$(MODELS_ENV)/installed: EXTRAS := [models]
$(GPU_ENV)/installed: EXTRAS := [dev,$(GPU_EXTRA)]
.venv-cuda/installed: EXTRAS := [cuda]
.venv-cuda13/installed: EXTRAS := [cuda13]
$(DEMO_ENV)/installed $(TEST_ENV)/installed $(GPU_ENV)/installed $(CUDA_ENVS:=/installed) $(MODELS_ENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "$(TOO_OLD)")'
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.$(EXTRAS)'
	@touch $@

$(TEST_ENV)/dask: $(TEST_ENV)/installed
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[cluster]'
	@touch $@

$(CUDA_ENVS:=/checkers): %/checkers: %/installed
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check pytest pytest-xdist uv
	@touch $@

$(TEST_ENV)/selenium: $(TEST_ENV)/installed
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check 'selenium>=4.20,<5'
	@touch $@

$(MODELS_ENV)/peers: $(MODELS_ENV)/installed
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile torch==2.13.0 'transformers>=5,<6' pytest pytest-xdist hypothesis gmpy2 ml_dtypes expecttest
	@# Without torchvision, whose builds do not all import beside this torch.
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --no-deps 'timm>=1,<2'
	@# Bytecode for what the tests' many processes import, even where Python is told to keep none.
	PYTHONDONTWRITEBYTECODE= $(@D)/bin/python -c 'import torch._dynamo, transformers.modeling_utils'
	@touch $@
