PYTHON ?= python3
BIN := .venv/bin
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iproto --plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy \
	--python_out=$(1) --mypy_out=quiet:$(1) phalanx/v1/peer.proto phalanx/v1/relay.proto

.PHONY: install demo test test-hosts test-oldest lint reference stubs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# On every core, unlike pip. Some packages hold files that do not compile, which pip ignores too.
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@

demo: install
	$(BIN)/phalanx demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-hosts: install  # Needs root, for network namespaces.
	$(BIN)/pytest -o addopts=--import-mode=importlib -s tests/hosts

# Every lower bound in pyproject.toml, as an exact version. On Linux that torch comes with 5 GB of CUDA libraries.
OLDEST ?= .venv-oldest
test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	grep -oE '"[a-z-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > $(OLDEST)/oldest.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/oldest.txt --editable '.[dev]'
	$(OLDEST)/bin/pytest $(TESTS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python docs/make_reference.py | diff - docs/reference.md  # If this fails: make reference
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call PROTOC,"$$fresh") && \
		diff -r -x __init__.py -x __pycache__ "$$fresh/phalanx/v1" node/phalanx/v1 || \
		{ echo 'The stubs do not match proto/: run make stubs'; exit 1; }

reference: install
	$(BIN)/python docs/make_reference.py > docs/reference.md

stubs: install
	$(call PROTOC,node)
