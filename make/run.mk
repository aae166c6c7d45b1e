.PHONY: trainers public-scripts run-overhead

# torchvision needs the torch that it was built for, so these get an environment of their own.
TRAINERS := .venv-trainers
PUBLIC := $(TRAINERS)/public

trainers: $(TRAINERS)/.ready  ## Test `run` with Lightning, transformers and torchrun
	$(TRAINERS)/bin/pytest -q -m slow tests/run/test_run_trainers.py

public-scripts: $(TRAINERS)/.ready $(PUBLIC)/examples $(PUBLIC)/nanoGPT  ## Test `run` on published training scripts
	PUBLIC_SCRIPTS=$(PUBLIC) $(TRAINERS)/bin/pytest -q -m slow tests/run/test_run_public_scripts.py

run-overhead: $(READY)  ## Time a watched ResNet-18 step against a plain one
	$(BIN)/python benchmarks/run_overhead.py

$(TRAINERS)/.ready: pyproject.toml
	$(PYTHON) -m venv $(TRAINERS)
	$(TRAINERS)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 lightning transformers accelerate pytest --editable .
	touch $@

$(PUBLIC)/examples: SOURCE = pytorch/examples 77f55b912142e11fcfdf5b530231fb9c52f181e8
$(PUBLIC)/nanoGPT: SOURCE = karpathy/nanoGPT 3adf61e154c3fe3fca428ad6bc3818b27a3b8291
$(PUBLIC)/examples $(PUBLIC)/nanoGPT: | $(TRAINERS)/.ready
	git init --quiet $@.part
	git -C $@.part fetch --quiet --depth 1 https://github.com/$(SOURCE)
	git -C $@.part checkout --quiet FETCH_HEAD
	mv $@.part $@
