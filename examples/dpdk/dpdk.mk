# All of Debian's DPDK is over 200 packages and a udev. The tests unpack the few that they use.
DPDK_ROOT := $(CURDIR)/target/tools/dpdk
DPDK_PARTS := eal ethdev mbuf mempool ring net kvargs telemetry meter hash rcu \
	mempool-ring bus-vdev net-memif net-af-packet
DPDK_MACHINE = $(shell $(CC) -print-multiarch)
DPDK_LIBRARIES = $(DPDK_ROOT)/usr/lib/$(DPDK_MACHINE)
DPDK_FLAGS = -isystem $(DPDK_ROOT)/usr/include/dpdk -isystem $(DPDK_ROOT)/usr/include/$(DPDK_MACHINE)/dpdk \
	-include rte_config.h -march=native -L$(DPDK_LIBRARIES) \
	-Wl,--no-as-needed,--disable-new-dtags,-rpath,$(DPDK_LIBRARIES) $(addprefix -lrte_,$(subst -,_,$(DPDK_PARTS)))
DPDK_ROLES := $(addprefix examples/dpdk/,roles.c server.c measure.c)

SUITES += test-dpdk
.PHONY: test-dpdk bench-dpdk dpdk-programs

test-dpdk: c-staged echo-client ## Test the DPDK example on two queues, with loss and a restart
	$(MAKE) dpdk-programs
	CAMBRIC_KEY=shared-with-the-client tests/bare/versus-linux --faults --expect 'a client left' veth '7000 7001' \
		examples/dpdk/start 2 net_af_packet0,iface=far,qpairs=2 192.0.2.2/24:7000 echo
	examples/dpdk/check
	$(C_COMPILE) examples/dpdk/queue-test.c examples/dpdk/queue.c $(C_FREESTANDING) $(DPDK_FLAGS) -o $(C_STAGE)/queue-test
	$(C_STAGE)/queue-test --no-huge -m 16 --no-pci --no-shconf --no-telemetry --log-level error
	examples/dpdk/measure 0.01 1

bench-dpdk: ## Measure the DPDK example over net_memif, beside bare frames and the UDP device
	@tests/tools/need-debian pkgconf iproute2
	$(MAKE) install-c PREFIX=$(C_STAGE) DESTDIR=
	$(MAKE) dpdk-programs
	examples/dpdk/measure 1 3

dpdk-programs: $(DPDK_ROOT)/usr
	$(C_COMPILE) $(addprefix examples/dpdk/,main.c bare.c card.c queue.c) $(DPDK_ROLES) $(C_FREESTANDING) $(DPDK_FLAGS) \
		-DON_FRAMES -o $(C_STAGE)/cambric-dpdk
	$(C_COMPILE) examples/dpdk/udp.c $(DPDK_ROLES) $(C_HOSTED) -o $(C_STAGE)/cambric-udp

$(DPDK_ROOT)/usr:
	tests/tools/need-debian libbsd-dev libnuma1 libfdt1 libjansson4
	tests/tools/unpack-debian $(DPDK_ROOT) libdpdk-dev $(DPDK_PARTS:%=librte-%23) librte-bus-pci23 librte-pci23
