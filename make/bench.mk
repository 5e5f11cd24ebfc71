.PHONY: bench bench-quick

# TRACES is the folder of public traces that docs/benchmarks.md describes.
# ONLY picks sections by name, and CELLS picks cells by the words in their names.
BENCH = $(BIN)/python -m bench.replays "$(or $(TRACES),../shared/traces)" $(ONLY) --cells "$(CELLS)"

PEERS := .cache/peers

$(PEERS)/.ready:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --disable-pip-version-check smg==1.13.0 vllm-router==0.1.17
	touch $@

bench: $(READY) $(if $(filter live,$(ONLY)),$(PEERS)/.ready) $(if $(filter fronts,$(ONLY)),.cache/envoy/.ready)
	@$(BENCH)

bench-quick: $(READY)
	@$(BENCH) --quick
