# FILTER picks tests by name. Most of them wait for timers, so many run at once.
# Only the true root may load an XDP program, so others skip those tests.

NET_TESTS := PATH="$$PATH:/usr/sbin:/sbin" unshare $$([ "$$(id -u)" = 0 ] || echo --map-root-user) --net \
	$(CARGO) test --offline --quiet --profile quick -p cambric-tests-net --test namespaces --

SUITES += test-net
.PHONY: test-net net-tests

test-net: net-tests ## Test UDP and TCP between network namespaces, with loss, NAT and partitions
	$(NET_TESTS) --test-threads 32 $$([ "$$(id -u)" = 0 ] || echo --skip xdp::) $(FILTER)

net-tests:
	@tests/tools/need-debian iproute2 nftables
	$(CARGO) test --profile quick -p cambric-tests-net --test namespaces --no-run
