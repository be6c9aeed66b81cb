PYTHON ?= python3
CONFIG ?= serve_config.yaml
BIN := .venv/bin

.PHONY: install serve test test-arm test-avx512 test-gpu rehearse lint proto

install: .venv/installed

# The package is editable, so only a change to the build or the C++ needs another install.
.venv/installed: pyproject.toml CMakeLists.txt $(wildcard specdec/kernels/cpu/csrc/* specdec/kernels/round/*.h)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	# The tests read trl's copies of the models' chat templates, and run speculators' heads beside ours.
	$(BIN)/pip install --no-deps trl==1.20.0 speculators==0.9.0
	$(BIN)/python -m compileall -q specdec deployments  # or with PYTHONDONTWRITEBYTECODE every process would
	touch $@

serve: install
	exec $(BIN)/specdec serve "$(CONFIG)"

# Many tests count a CPU's passes, and `device: auto` would take a GPU.
test: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test-arm: install
	$(BIN)/pytest tests/kernels/arm/thorough.py --timeout 3600

test-avx512: install
	$(BIN)/pytest tests/kernels/avx512/thorough.py --timeout 3600

# The first command fails without a GPU, where the tests would pass under Triton's interpreter.
test-gpu: install
	$(BIN)/python -m specdec.bench.gpu --only logits
	$(BIN)/pytest tests/kernels/gpu tests/engine/test_promise.py -k "gpu or cuda"

rehearse: install
	$(BIN)/pytest rehearsals --timeout 1200

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

proto: install
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. specdec/api/inference.proto
