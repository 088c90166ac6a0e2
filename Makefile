MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
PIP_INSTALL := -m pip install --disable-pip-version-check

# WITH_UV=1 has uv fill .venv, which is much faster. It reads none of pip's settings, so it is told of pip's
# folder of wheels, which may hold a CPU build of torch. If uv fails, as behind a private index, pip takes over.
WHEELS = $(or $(PIP_FIND_LINKS),$(shell $(PYTHON) -m pip config get global.find-links 2> /dev/null))
with_uv = $(BIN)/uv pip install --quiet --python $(BIN)/python $(addprefix --find-links=,$(WHEELS)) $(1) ||
install = $(if $(WITH_UV),$(call with_uv,$(1))) $(BIN)/python $(PIP_INSTALL) $(1)

# The oldest supported generator, since stubs refuse a runtime older than it.
PROTOC_PACKAGES := grpcio-tools==1.76.0 mypy-protobuf==5.1.0
protoc = PATH="$(CURDIR)/.venv-protoc/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	proto/kvrelay/v1/*.proto

# Programs that tests run. Those that are not on the PATH come from conda-forge.
PROGRAMS := grpcurl redis-server
# These as PROGRAM:PACKAGE. They need no libraries, and kubernetes-server would bring a kubelet and kubectl.
STANDALONE := buf:buf helm:kubernetes-helm etcd:etcd kube-apiserver:kubernetes-server
missing = $(strip $(foreach entry,$(1),$(if $(shell command -v $(firstword $(subst :, ,$(entry)))),,$(lastword $(subst :, ,$(entry))))))
MISSING := $(call missing,$(PROGRAMS))
MISSING_STANDALONE := $(call missing,$(STANDALONE))
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
conda_create = rm -rf $(1) && $(CONDA) create --quiet --yes --prefix "$(CURDIR)/$(1)" --override-channels -c conda-forge

# Tests read its copies of published chat templates, and need none of its dependencies.
TEMPLATES := trl==1.20.0

# The `nixl` extra would bring a second build, for CUDA 12. This one also runs without CUDA.
NIXL := nixl==1.5.2 nixl-cu13==1.5.2

# Only the long tests run these, and without a network, since they call their makers.
AGENTS := @openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358

.PHONY: serve test test-long lint schema stubs check-stubs gpu-check

serve: .venv/.runtime
	@exec $(BIN)/kvrelay serve "$(MODEL)" $(ARGS)

test: .venv/.dev .venv-protoc/.ready .tools/.ready .tools/kubernetes/.ready
	PATH="$$PATH:$(CURDIR)/.tools/bin:$(CURDIR)/.tools/kubernetes/bin" $(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-long: .tools/agents/.ready
	$(MAKE) test ARGS="-m long $(ARGS)"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Uses $(PYTHON) as it is, and installs nothing.
gpu-check:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m kvbench.gpu_check $(ARGS)

# The Helm chart's, and docs/settings.md, after a change to the settings.
schema: .venv/.runtime
	$(BIN)/python deploy/helm/write_schema.py
	$(BIN)/python docs/write_settings.py

stubs: .venv-protoc/.ready
	$(call protoc,.)

check-stubs: .venv-protoc/.ready
	rm -rf build/stubs && mkdir -p build/stubs
	$(call protoc,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/kvrelay/v1 kvrelay/v1

.venv/.runtime: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) and sys.exit(); sys.exit("kvrelay needs Python 3.11 or newer: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(if $(WITH_UV),$(BIN)/python $(PIP_INSTALL) uv==0.13.8)
	$(call install,-c constraints.txt -e '.[plot]')
	touch $@

.venv/.dev: .venv/.runtime
	$(call install,-c constraints.txt -e '.[dev]')
	$(call install,--no-deps $(TEMPLATES) $(if $(filter Linux,$(shell uname)),$(NIXL)))
	touch $@

.tools/.ready: Makefile
ifneq ($(and $(MISSING),$(CONDA)),)
	$(call conda_create,.tools) $(MISSING)
	touch $@
endif

.tools/kubernetes/.ready: Makefile | .tools/.ready
ifneq ($(and $(MISSING_STANDALONE),$(CONDA)),)
	$(call conda_create,.tools/kubernetes) --no-deps $(MISSING_STANDALONE)
	touch $@
endif

.tools/agents/.ready: Makefile | .tools/.ready
ifneq ($(shell command -v npm),)
	npm install --prefix .tools/agents --ignore-scripts --no-audit --no-fund $(AGENTS)
	touch $@
endif

.venv-protoc/.ready: Makefile
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/python $(PIP_INSTALL) $(PROTOC_PACKAGES)
	touch $@
