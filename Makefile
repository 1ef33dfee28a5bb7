PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
NATIVE := $(shell find kprof_trace/_native -name '*.cpp' -o -name '*.h')

.PHONY: demo test gpu lint bench proto

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py demo.pftrace

test: $(VENV)/.tools
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

# With the Python that has this package, torch and the test tools already, so that it needs no network.
gpu:
	$(PYTHON) -m pytest -m gpu -rP tests/capture/test_gpu.py tests/capture/test_cuda.py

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
