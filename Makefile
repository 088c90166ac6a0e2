MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
PIP_INSTALL := -m pip install --disable-pip-version-check

# The oldest supported generator, since stubs refuse a runtime older than it.
PROTOC_PACKAGES := grpcio-tools==1.76.0 mypy-protobuf==5.1.0
protoc = PATH="$(CURDIR)/.venv-protoc/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	proto/kvrelay/v1/*.proto

# Programs that tests run. Those that are not on the PATH come from conda-forge.
PROGRAMS := grpcurl redis-server
MISSING := $(strip $(foreach program,$(PROGRAMS),$(if $(shell command -v $(program)),,$(program))))
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

.PHONY: serve test lint stubs check-stubs gpu-check

serve: .venv/.runtime
	@exec $(BIN)/kvrelay serve "$(MODEL)" $(ARGS)

test: .venv/.dev .venv-protoc/.ready .tools/.ready
	PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/pytest -n $(JOBS) --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Uses $(PYTHON) as it is, and installs nothing.
gpu-check:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m kvbench.gpu_check $(ARGS)

stubs: .venv-protoc/.ready
	$(call protoc,.)

check-stubs: .venv-protoc/.ready
	rm -rf build/stubs && mkdir -p build/stubs
	$(call protoc,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/kvrelay/v1 kvrelay/v1

.venv/.runtime: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) and sys.exit(); sys.exit("kvrelay needs Python 3.11 or newer: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/python $(PIP_INSTALL) -c constraints.txt -e '.[dev]'
	touch $@

.tools/.ready: Makefile
ifneq ($(and $(MISSING),$(CONDA)),)
	rm -rf .tools
	$(CONDA) create --quiet --yes --prefix "$(CURDIR)/.tools" --override-channels -c conda-forge $(MISSING)
	touch $@
endif

.venv-protoc/.ready: Makefile
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/python $(PIP_INSTALL) $(PROTOC_PACKAGES)
	touch $@
