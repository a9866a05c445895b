SCALE ?= quick
PYTHON ?= python3
# `make test CONSTRAINTS=` installs the newest releases in place of the tested versions.
CONSTRAINTS ?= constraints.txt
BIN := .venv/bin
LAB := $(BIN)/python -m topk.lab
INSTALL := $(BIN)/pip install -q $(addprefix -c ,$(CONSTRAINTS))
REQUIRE_GPU := $(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'No GPU.')"

.PHONY: reproduce test lint book nbval peers gpu gpu-benchmark constraints

reproduce: .venv/installed $(if $(filter quick,$(SCALE)),,peers)
	$(LAB) run --scale $(SCALE)
	$(LAB) book --scale $(SCALE)

test: .venv/installed
	$(MAKE) -j3 lint book nbval
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

nbval: .venv/installed
	$(LAB) check

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

book: .venv/installed
	$(LAB) book

gpu: .venv/installed
	$(REQUIRE_GPU)
	$(BIN)/pytest -q tests/core tests/attacks
	$(LAB) run benchmark-interfaces benchmark-checks --scale book

gpu-benchmark: peers
	$(REQUIRE_GPU)
	$(LAB) run benchmark --scale book

peers: .venv/peers

constraints: peers
	$(BIN)/pip freeze --exclude-editable > constraints.txt

.venv/installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv .venv
	$(INSTALL) -e ".[book,test,transformers]"
	touch $@

# Separate, because one of adv-lib's dependencies (openTSNE) needs a C++ compiler.
.venv/peers: .venv/installed
	$(INSTALL) -e ".[peers]"
	touch $@
