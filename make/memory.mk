.PHONY: memory-accuracy memory-speed memory-hf

memory-accuracy: $(LIBRARIES)/.ready  ## Compare memplan with 31 published CUDA measurements
	$(LIBRARIES)/bin/python benchmarks/memory_accuracy.py

memory-speed: $(LIBRARIES)/.ready  ## Plan a Llama of 70 billion parameters, against torch's MemTracker
	$(LIBRARIES)/bin/python benchmarks/memory_speed.py

memory-hf: $(LIBRARIES)/.ready  ## Run memplan's tests that need transformers
	$(LIBRARIES)/bin/pytest -q -m slow tests/memory
