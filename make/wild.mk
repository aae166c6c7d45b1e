.PHONY: wild

wild: $(LIBRARIES)/.ready  ## Check library architectures, and each folder of checkouts in CORPORA; print every alarm
	$(LIBRARIES)/bin/python tools/wild.py --libraries $(CORPORA)
