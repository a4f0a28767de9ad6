# FILTER picks tests by name. Most of them wait for timers, so many run at once.
# Only the true root may load an XDP program, so others skip those tests.

NET_TESTS := PATH="$$PATH:/usr/sbin:/sbin" unshare $$([ "$$(id -u)" = 0 ] || echo --map-root-user) --net \
	$(CARGO) test --offline --quiet --profile quick -p cambric-tests-net --test namespaces --

SUITES += test-net
.PHONY: test-net bench-long-path bench-fabric bench-xdp net-tests

test-net: net-tests ## Test UDP and TCP between network namespaces, with loss, NAT and partitions
	$(NET_TESTS) --test-threads 32 $$([ "$$(id -u)" = 0 ] || echo --skip xdp::) $(FILTER)

bench-long-path: net-tests ## Measure UDP at 100 Mbit/s and 50 ms, with loss and beside kernel TCP
	$(NET_TESTS) --ignored --nocapture --exact long_path::one_percent_loss_leaves_most_of_the_link_in_ten_runs
	$(NET_TESTS) --ignored --nocapture --exact long_path::the_link_is_shared_with_a_kernel_tcp_flow

bench-fabric: ## Print the reliable link's figures in the simulator: incast, jitter and queues
	$(CARGO) test --profile quick -p cambric-core --test reliable -- --nocapture figures:: | grep -E 'of the link|^test result'

bench-xdp: build ## Measure the latency of xdp beside that of UDP, on a veth (as root)
	@tests/tools/need-debian iproute2
	tests/net/race-xdp

net-tests:
	@tests/tools/need-debian iproute2 nftables
	$(CARGO) test --profile quick -p cambric-tests-net --test namespaces --no-run
