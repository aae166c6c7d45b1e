.PHONY: bench

bench: $(READY)  ## Time the commands against `import torch`, their scaling, and the peers that install
	-$(BIN)/pip install --quiet torchinfo torchlens torchtest2
	$(BIN)/python -m compileall -q torchdoctor
	$(BIN)/python benchmarks/speed.py
