# The first two print the figures of tests, whose rigs they need.

.PHONY: bench-long-path bench-fabric bench-xdp

bench-long-path: net-tests ## Measure UDP at 100 Mbit/s and 50 ms, with loss and beside kernel TCP
	$(NET_TESTS) --ignored --nocapture --exact long_path::with_one_percent_loss
	$(NET_TESTS) --ignored --nocapture --exact long_path::beside_a_kernel_tcp_flow

bench-fabric: ## Print the reliable link's figures in the simulator: incast, jitter and queues
	$(CARGO) test --profile quick -p cambric-core --test reliable -- --nocapture figures:: | grep -E 'of the link|^test result'

bench-xdp: build ## Measure the latency of xdp beside that of UDP, on a veth (as root)
	@tests/tools/need-debian iproute2
	bench/net/race-xdp
