.PHONY: bench-insight test-browser

# TRACES adds the public traces that docs/replay.md describes. ONLY picks sections by name.
bench-insight: $(READY)
	@$(BIN)/python -m bench.insight $(ONLY) $(if $(TRACES),--traces "$(TRACES)")

# `make test` skips the browser tests if there is no Chromium. This installs Debian's, and cannot skip.
APT := $(if $(filter 0,$(shell id -u)),,sudo )apt-get -qq -o DPkg::Lock::Timeout=300
test-browser: $(READY)
	command -v chromium || { $(APT) update && $(APT) install --yes --no-install-recommends chromium; }
	REQUIRE_BROWSER=1 $(BIN)/pytest -q tests/test_browser.py
