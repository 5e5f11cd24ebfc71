.PHONY: bench bench-quick

# TRACES is the folder of public traces that docs/replay.md describes. ONLY picks sections by name.
BENCH = $(BIN)/python -m bench.replays "$(or $(TRACES),$(error set TRACES to the folder of public traces; see docs/replay.md))" $(ONLY)

bench: $(READY)
	@$(BENCH)

bench-quick: $(READY)
	@$(BENCH) --quick
