PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
GPU_VENV ?= .venv-gpu
GPU_TORCH ?= torch==2.14.1
WHEELS ?= build/wheels
GPU_PYTHON ?= 3.12
GPU_NEEDS := pytest pytest-rerunfailures hypothesis jsonschema scikit-build-core nanobind
GPU_TESTS := -m gpu tests/gpu tests/capture/test_cuda.py tests/standin_gpu
BIN := $(VENV)/bin
NATIVE := $(shell find kprof_trace/_native -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-gpu wheels gpu lint bench proto

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py demo.pftrace

test: $(VENV)/.tools
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m 'not gpu' $(ARGS)

# On a real GPU if there is one, and otherwise on the stand-in.
test-gpu: $(GPU_VENV)/.tools
	$(GPU_VENV)/bin/python -m tests.standin_gpu --unless-real $(GPU_VENV)/bin/python -m pytest -n 2 $(GPU_TESTS) $(ARGS)

# For a machine with a GPU, torch, a compiler and no network: make wheels elsewhere, copy the folder, and make gpu there.
wheels:
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary=:all: --python-version $(GPU_PYTHON) \
		--platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 $(GPU_NEEDS) $$($(PYTHON) -c \
		"import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'])")

gpu:
	$(PYTHON) -m pip install --quiet --no-index --find-links $(WHEELS) --upgrade --target build/gpu . $(GPU_NEEDS)
	PYTHONPATH=$(CURDIR)/build/gpu $(PYTHON) -m pytest $(GPU_TESTS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.tools
	$(BIN)/python -m benchmarks $(ARGS)

# An old compiler, in its own environment: its output runs on every protobuf that we allow.
proto:
	test -d build/protoc || $(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	build/protoc/bin/python -m grpc_tools.protoc -Iproto --python_out=kprof_trace/formats/schema \
		--pyi_out=kprof_trace/formats/schema proto/kprof_trace.proto

$(VENV)/.package: pyproject.toml CMakeLists.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable .
	$(BIN)/python -m compileall -q kprof_trace
	touch $@

# The extras of pyproject.toml, without building the package again.
$(VENV)/.tools: $(VENV)/.package
	$(BIN)/python -c "import tomllib; extras = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']; \
		print(*(need for name in extras.keys() - {'bench'} for need in extras[name]), sep='\n')" > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@

# The stand-in needs one more package of CUDA's headers, in the version that torch has chosen.
$(GPU_VENV)/.tools: pyproject.toml CMakeLists.txt $(NATIVE)
	test -x $(GPU_VENV)/bin/python || $(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet '$(GPU_TORCH)' --editable '.[tinygrad]' pytest pytest-xdist pytest-rerunfailures \
		hypothesis jsonschema viztracer==1.1.1 transformers accelerate lightning ipython
	$(GPU_VENV)/bin/pip install --quiet 'cuda-toolkit[crt]'
	touch $@
