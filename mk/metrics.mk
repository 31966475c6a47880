# The check of the alert rules. See docs/metrics.md.

PROMTOOL ?= $(TOOLS)/promtool

.PHONY: test-alerts

test-alerts: $(PROMTOOL)
	$(PROMTOOL) check rules packaging/prometheus/alerts.yml
	$(PROMTOOL) test rules packaging/prometheus/alerts_test.yml

# The package is only unpacked, since installing it would start a Prometheus.
# Later releases of Debian and Ubuntu have promtool in a package of its own.
$(TOOLS)/promtool:
	rm -rf $@.deb && mkdir -p $@.deb
	cd $@.deb && apt-get -qq download $$(apt-cache show promtool 2>/dev/null | grep -q '^Package:' && echo promtool || echo prometheus)
	dpkg-deb --fsys-tarfile $@.deb/*.deb | tar -x -C $@.deb ./usr/bin/promtool
	mv $@.deb/usr/bin/promtool $@ && rm -r $@.deb
