# torchvision needs the torch that it was built for, so the libraries get an environment of their own.
WILD := .venv-wild

.PHONY: wild

wild: $(WILD)/.ready  ## Check library architectures, and each folder of checkouts in CORPORA; print every alarm
	$(WILD)/bin/python tools/wild.py --libraries $(CORPORA)

$(WILD)/.ready: pyproject.toml
	$(PYTHON) -m venv $(WILD)
	$(WILD)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 timm transformers einops --editable .
	touch $@
