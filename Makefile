PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-slow lint install horovod java

demo: java install
	$(BIN)/efficare demo

# Each worker has its own OpenMP threads, which must not spin while another worker needs the core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

test: java horovod lint
	$(PYTEST) -m 'not slow'

test-slow: java horovod
	$(PYTEST) -m slow --timeout 900

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

horovod: install
	infra/build_horovod.sh $(BIN)/python

java:
	@$(if $(JAVA_HOME),"$(JAVA_HOME)/bin/")java -version >/dev/null 2>&1 || \
	  { echo "Spark needs Java 17 or later. On Debian or Ubuntu: apt-get install openjdk-17-jre-headless"; exit 1; }

.venv/installed: pyproject.toml constraints.txt
	@command -v c++ >/dev/null || \
	  { echo "fastText needs a C++ compiler. On Debian or Ubuntu: apt-get install build-essential cmake"; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip wheel
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
