.PHONY: wild clones

wild: $(LIBRARIES)/.ready  ## Check library architectures, and each folder of checkouts in CORPORA; print every alarm
	$(LIBRARIES)/bin/python tools/wild.py --libraries $(CORPORA)

clones: $(LIBRARIES)/.ready  ## Run the training scripts in benchmarks/clones/LIST.jsonl with no data, from the folder CHECKOUTS
	$(LIBRARIES)/bin/python tools/clones.py benchmarks/clones/$(LIST).jsonl $(CHECKOUTS)
