.PHONY: memory-accuracy memory-speed memory-hf large-peaks step-times

memory-accuracy: $(LIBRARIES)/.ready  ## Compare memplan with 31 published CUDA measurements
	$(LIBRARIES)/bin/python benchmarks/memory_accuracy.py

large-peaks: $(LIBRARIES)/.ready  ## Compare memplan with published peaks of adapters, quantisation, generation and sharding
	$(LIBRARIES)/bin/python benchmarks/plans.py peaks

step-times: $(LIBRARIES)/.ready  ## Compare memplan with published step times, and fit its constants again
	$(LIBRARIES)/bin/python benchmarks/plans.py times
	$(LIBRARIES)/bin/python benchmarks/plans.py fit

memory-speed: $(LIBRARIES)/.ready  ## Plan a Llama of 70 billion parameters, against torch's MemTracker
	$(LIBRARIES)/bin/python benchmarks/memory_speed.py

memory-hf: $(LIBRARIES)/.ready  ## Run memplan's tests that need transformers
	$(LIBRARIES)/bin/pytest -q -m slow tests/memory
