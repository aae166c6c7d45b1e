OLDEST_TORCH := 2.9.1
NEWEST_TORCH := 2.14.1
RECORDINGS ?= tests/devices/recordings

.PHONY: calibrate compat sweep architectures

# In no environment of ours: a machine with a GPU has its own torch, and often no network.
calibrate:  ## On a machine with a GPU: add what it does to the tests' recordings
	mkdir -p $(RECORDINGS)
	$(PYTHON) -m torchdoctor calibrate --output $(RECORDINGS)

compat: $(READY)  ## Run the suite on the oldest and the newest torch, and check the types for macOS and Windows
	$(MAKE) test lengthy TORCH=$(OLDEST_TORCH) VENV=.venv-$(OLDEST_TORCH)
	$(MAKE) test lengthy TORCH=$(NEWEST_TORCH) VENV=.venv-$(NEWEST_TORCH)
	$(BIN)/mypy --platform darwin
	$(BIN)/mypy --platform win32

sweep: $(READY)  ## Run every sample of PyTorch's op_db on simulated cuda and mps
	$(BIN)/pytest -q -m slow tests/devices/test_op_sweep.py

architectures: $(LIBRARIES)/.ready  ## Train sixteen architectures on simulated cuda and mps, against the CPU's losses
	$(LIBRARIES)/bin/pytest -q -m slow tests/devices/test_architectures.py
