.PHONY: trainers public-scripts

trainers: $(LIBRARIES)/.ready  ## Test `run` with Lightning, transformers and torchrun, stand-ins for their data, and `check` with their models
	$(LIBRARIES)/bin/pytest -q -m slow tests/run/test_run_trainers.py tests/run/test_stand_in_sources.py \
		tests/checking/test_library_models.py

public-scripts: $(LIBRARIES)/.ready  ## Test `run` on the checkouts `examples` and `nanoGPT` in the folder CHECKOUTS
	$(if $(CHECKOUTS),,$(error set CHECKOUTS to a folder that holds pytorch/examples and karpathy/nanoGPT))
	CHECKOUTS="$(CHECKOUTS)" $(LIBRARIES)/bin/pytest -q -m slow tests/run/test_run_public_scripts.py
