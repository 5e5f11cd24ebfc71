# The router's own benchmarks. They need Linux and two idle cores; docs/performance.md describes them.
ATHERIS := .cache/atheris
FUZZ_SECONDS ?= 60

.PHONY: bench-cpu bench-scale bench-timings bench-soak bench-vllm fuzz

bench-cpu: $(READY) $(PEERS)/.ready
	@$(BIN)/python -m bench.cpu

bench-scale bench-timings bench-soak: bench-%: $(READY)
	@$(BIN)/python -m bench.$* $(ONLY)

bench-vllm: $(READY)
	@$(BIN)/python -m bench.real_vllm $(or $(URLS),$(error set URLS to those of two or more vLLM servers))

$(ATHERIS)/.ready: | $(READY)
	$(BIN)/pip install --quiet --disable-pip-version-check --target $(ATHERIS) atheris==3.0.0
	touch $@

fuzz: $(READY) $(ATHERIS)/.ready
	for target in $(or $(ONLY),prompt usage metrics traces config); do \
		PYTHONPATH=$(ATHERIS) $(BIN)/python -m bench.fuzz $$target .cache/fuzz/$$target \
			-max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_final_stats=1 || exit; \
	done
