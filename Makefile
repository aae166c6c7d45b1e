# Each target sets up all that it needs. `make test TORCH=2.14.1` tries another torch, in an environment of its own.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# torchvision loads only beside the torch that it was built for, so the model libraries share an environment.
LIBRARIES ?= .venv-libraries

# Two workers share two cores, and a thread that spins as it waits takes one of them.
export OMP_WAIT_POLICY ?= passive

.PHONY: help demo test lengthy lint docs manual

help:  ## List the targets
	@sed -n "s/^\([a-z-]*\):.*## \(.*\)/\1: \2/p" $(MAKEFILE_LIST)

demo: $(READY)  ## Diagnose the five scenarios
	@for fault in scenarios/*/bug*.py; do \
		printf '\n$$ torchdoctor check %s\n' $$fault; \
		$(BIN)/torchdoctor check $$fault; test $$? -eq 1 || exit 1; \
	done

test: lint  ## Run the linters and the quick tests
	$(BIN)/pytest -n 2 --dist loadgroup -q

lengthy: $(READY)  ## Run the slower tests, which CI does next
	$(BIN)/pytest -n 2 --dist loadgroup -q -m lengthy

lint: $(READY)  ## Run ruff, mypy and the import contracts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)  ## Write docs/rules.md from the rules' docstrings
	$(BIN)/python -m torchdoctor.reporters.rule_pages > docs/rules.md

manual: $(READY)  ## Run the commands of every page under docs/; `make test` runs the README's
	$(BIN)/pytest -n 2 -q -m slow tests/test_manual.py

# pip compiles on one core. torch ships a file that only a newer Python can compile.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile torch==$(TORCH) --editable ".[dev]"
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' torchdoctor $(VENV)/lib
	touch $@

$(LIBRARIES)/.ready: pyproject.toml
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/pip install --quiet --editable ".[dev]" \
		torch==2.14.1 torchvision==0.29.1 accelerate bitsandbytes datasets einops hydra-core lightning \
		opencv-python-headless peft tensorboard timm transformers trl
	$(LIBRARIES)/bin/pip install --quiet --no-deps torchaudio
	touch $@

include $(wildcard make/*.mk)
