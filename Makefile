# Each target installs what it needs into $(VENV), once.
# ARGS goes to the target's program: make demo ARGS=photo.jpg, make bench ARGS="resize --awkward".
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Installed ahead of the extras, so that tests and timings always meet the same release.
TORCH := torch==2.13.0

.PHONY: test test-models lint demo bench gpu-bundle gpu-evidence
# Two pips must not write to one environment at once.
.NOTPARALLEL:

# Many tests start an interpreter, which need not then compile the sources again.
test: $(VENV)/.installed-test
	$(BIN)/python -m compileall -q opreg
	$(BIN)/python -m pytest -n logical $(ARGS)

test-models: $(VENV)/.installed-test
	$(BIN)/python -m pytest -m download $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy opreg
	$(BIN)/lint-imports

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/demo.py $(ARGS)

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

gpu-bundle: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks.gpu build/gpu-bundle $(ARGS)

gpu-evidence: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks.gpu.evidence $(ARGS)

$(VENV)/.created:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/.installed-torch: | $(VENV)/.created
	$(PIP) $(TORCH)
	touch $@

# scikit-image supplies the photograph.
$(VENV)/.installed-demo: setup.cfg | $(VENV)/.created
	$(PIP) -e '.[image,tune]' scikit-image
	touch $@

$(addprefix $(VENV)/.installed-,test dev bench): $(VENV)/.installed-%: setup.cfg $(VENV)/.installed-torch
	$(PIP) -e '.[$*]'
	touch $@
