# A real control plane, Helm and Prometheus, unpacked under .cache (about 1 GB) and run on loopback.
# scale.mk adds Valkey and Envoy. It needs micromamba, openssl, and Debian's apt-get and dpkg. Nothing is installed on the system.
CLUSTER := .cache/cluster
CLUSTER_APT := -qq -o Dir::State::Lists=$(abspath $(CLUSTER))/apt -o Dir::Cache=$(abspath $(CLUSTER))/apt

.PHONY: test-cluster

$(CLUSTER)/conda/.ready: make/cluster.mk
	@command -v micromamba >/dev/null || { echo "test-cluster needs micromamba on the PATH" >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 kubernetes-helm=4.2.0
	touch $@

# conda-forge's Prometheus comes without promtool.
$(CLUSTER)/prometheus/.ready: make/cluster.mk
	rm -rf $(@D)
	mkdir -p $(@D) $(CLUSTER)/apt/partial
	-apt-get $(CLUSTER_APT) update
	cd $(@D) && apt-get $(CLUSTER_APT) download prometheus && for deb in *.deb; do dpkg -x $$deb . && rm $$deb; done
	touch $@

test-cluster: $(READY) $(CLUSTER)/conda/.ready $(CLUSTER)/prometheus/.ready
	$(BIN)/pytest -q tests/cluster
