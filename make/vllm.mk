# Checks the engine model against vLLM's own scheduler, in a venv of its own (1.6 GB; no GPU or weights).
VLLM_VENV := .cache/vllm
VLLM_PIP := $(VLLM_VENV)/bin/pip install --quiet --disable-pip-version-check --no-compile

.PHONY: test-vllm

$(VLLM_VENV)/.ready: tests/vllm/requirements.txt make/vllm.mk
	test -x $(VLLM_VENV)/bin/pip || $(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_PIP) --no-warn-conflicts --requirement tests/vllm/requirements.txt
	$(VLLM_PIP) --no-deps vllm==0.36.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
	touch $@

# The variables keep vLLM off the network. The project's pytest settings need plugins that this venv lacks.
test-vllm: $(VLLM_VENV)/.ready
	VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 HF_HUB_OFFLINE=1 \
		$(VLLM_VENV)/bin/python -m pytest -q -c tests/vllm/pytest.ini tests/vllm
