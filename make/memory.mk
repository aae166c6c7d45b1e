MODELS_TORCH := 2.14.1
MODELS_BIN := .venv-$(MODELS_TORCH)/bin

.PHONY: memory-accuracy memory-speed memory-hf model-libraries

memory-accuracy: model-libraries  ## Compare memplan with 31 published CUDA measurements
	$(MODELS_BIN)/python benchmarks/memory_accuracy.py

memory-speed: model-libraries  ## Plan a Llama of 70 billion parameters, against torch's MemTracker
	$(MODELS_BIN)/python benchmarks/memory_speed.py

memory-hf: model-libraries  ## Run memplan's tests that need transformers
	$(MODELS_BIN)/pytest -q -m slow tests/memory

model-libraries:
	$(MAKE) .venv-$(MODELS_TORCH)/.ready TORCH=$(MODELS_TORCH) VENV=.venv-$(MODELS_TORCH)
	$(MODELS_BIN)/pip install --quiet torch==$(MODELS_TORCH) torchvision timm transformers
