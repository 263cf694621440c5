# The chart is tested on a real Kubernetes API server. helm, etcd and kube-apiserver come from conda-forge, through
# micromamba. It has no promtool, so that is unpacked from Debian's package, unless one is on the PATH.
TOOLS := $(CURDIR)/.tools
MICROMAMBA ?= micromamba
APT := apt-get -qq -o Dir::State::lists=$(TOOLS)/apt -o Dir::Cache=$(TOOLS)/apt -o APT::Sandbox::User=$$(id -un)

.PHONY: test-chart

test-chart: .venv/.dev $(TOOLS)/kubernetes/bin/helm $(if $(shell command -v promtool),,$(TOOLS)/bin/promtool)
	PATH="$(TOOLS)/kubernetes/bin:$(TOOLS)/bin:$$PATH" $(BIN)/pytest -m chart tests/charts $(ARGS)

$(TOOLS)/kubernetes/bin/helm:
	@command -v $(MICROMAMBA) >/dev/null || { echo "install micromamba, or set MICROMAMBA to mamba or conda"; exit 1; }
	$(MICROMAMBA) create --quiet --yes --prefix $(TOOLS)/kubernetes --override-channels --channel conda-forge \
		kubernetes-helm kubernetes-server etcd

$(TOOLS)/bin/promtool:
	mkdir -p $(TOOLS)/apt/partial $(TOOLS)/bin
	$(APT) update
	cd $(TOOLS)/apt && { $(APT) download promtool 2>/dev/null || $(APT) download prometheus; }
	dpkg-deb --fsys-tarfile $(TOOLS)/apt/prom*.deb | tar -x -C $(TOOLS)/bin --strip-components 3 ./usr/bin/promtool
	rm -r $(TOOLS)/apt
