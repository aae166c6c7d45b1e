# Checks against real tools. Each installs what it needs, except Chromium and its driver, npm and micromamba.
TOOLS := $(abspath build/tools)
CONDA ?= micromamba
SLOW := $(BIN)/pytest -q -m slow tests/ci -k

.PHONY: browser actionlint sarif pre-commit wheel

browser: $(READY)  ## Test the HTML report in Chromium, and leave screenshots in build/screenshots
	$(BIN)/pip install --quiet selenium
	$(SLOW) test_browser

actionlint: $(READY) $(TOOLS)/conda/bin/actionlint  ## Lint action.yml, the workflow that init writes, and the GitLab job
	$(BIN)/pip install --quiet check-jsonschema
	PATH="$(TOOLS)/conda/bin:$$PATH" $(SLOW) test_actionlint

sarif: $(READY) $(TOOLS)/node_modules/.bin/sarif-multitool  ## Validate SARIF with Microsoft's validator
	PATH="$(TOOLS)/node_modules/.bin:$$PATH" $(SLOW) test_sarif_validator

pre-commit: $(READY)  ## Try the hook with the real pre-commit
	$(BIN)/pip install --quiet pre-commit
	$(SLOW) test_pre_commit

wheel: $(READY)  ## Install from a wheel, from a git URL and through the action, and run each command
	$(SLOW) test_installed

$(TOOLS)/conda/bin/actionlint:
	$(CONDA) create --quiet --yes --prefix $(TOOLS)/conda --channel conda-forge actionlint shellcheck

$(TOOLS)/node_modules/.bin/sarif-multitool:
	npm install --silent --prefix $(TOOLS) @microsoft/sarif-multitool
