PYTHON ?= python3
CONFIG ?= serve_config.yaml
BIN := .venv/bin

.PHONY: install serve test lint proto

install: .venv/installed

# The package is editable, so only a change to the build or the C++ needs another install.
.venv/installed: pyproject.toml CMakeLists.txt $(wildcard specdec/kernels/cpu/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

# `serve run` sleeps on a config that cannot deploy, so the config is checked first.
# Ray's token keeps others off the ports that Ray itself opens. The other two bound what its proxy holds for a client.
serve: install
	$(BIN)/specdec plan "$(CONFIG)"
	RAY_AUTH_MODE=token RAY_SERVE_GRPC_MAX_MESSAGE_SIZE=$${RAY_SERVE_GRPC_MAX_MESSAGE_SIZE:-268435456} \
		RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=deployments.proxy.http_middleware \
		exec $(BIN)/serve run "$(CONFIG)"

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

proto: install
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. specdec/api/inference.proto
