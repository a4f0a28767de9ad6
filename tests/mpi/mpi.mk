# FILTER picks jobs by a pattern for their names, such as FILTER='mpich.*8 ranks'.
# OUTAGE is the seconds for which the network is cut, such as OUTAGE=60.

MPI_DIR := target/mpi
MPI_TOOLS := $(CURDIR)/target/tools
MPI_CFLAGS := -O2 -g -Wall -Wextra -Werror -Wno-stringop-overflow -pthread
MPI_CC_openmpi4 := mpicc.openmpi
MPI_CC_openmpi5 := OMPI_CC=$(CC) $(MPI_TOOLS)/openmpi/bin/mpicc
MPI_CC_mpich := MPICH_CC=$(CC) $(MPI_TOOLS)/mpich/bin/mpicc -Wl,-rpath,$(MPI_TOOLS)/mpich/lib
# Intel MPI has the binary interface of MPICH.
MPI_CC_intel = $(CC) -I$(MPI_TOOLS)/mpich/include -Wl,--no-as-needed,-rpath,$(MPI_TOOLS)/intel-mpi/lib $(MPI_TOOLS)/intel-mpi/lib/libmpi.so.12

SUITES += test-mpi
.PHONY: test-mpi mpi-tools conda-mpi-tools

test-mpi: provider-quick $(addprefix $(MPI_DIR)/,stranger $(addprefix exercise-,openmpi5 openmpi4 mpich intel)) ## Run Open MPI, MPICH and Intel MPI on the provider
	$(CARGO) build --profile quick -p cambric-cli -p cambric-soft-efa
	tests/tools/isolate tests/mpi/run "$(FILTER)"

conda-mpi-tools:
	@tests/tools/need-debian gcc iproute2
	@tests/tools/need-conda openmpi openmpi=5.0 mpi4py=4.1 libfabric=2.6 python=3.12 >/dev/null
	@tests/tools/need-conda mpich mpich=5.0 mpi4py=4.1 libfabric=2.6 python=3.12 >/dev/null

mpi-tools: conda-mpi-tools provider-tools $(MPI_TOOLS)/netpipe-mpich
	@tests/tools/need-debian libopenmpi-dev netpipe-openmpi nftables openmpi-bin python3-mpi4py
	@tests/tools/need-conda intel-mpi impi_rt=2021.17 >/dev/null

# Debian's NetPIPE knows MPICH's library by another name. Installing it would bring an MPICH that
# has no libfabric.
$(MPI_TOOLS)/netpipe-mpich:
	tests/tools/unpack-debian $@ netpipe-mpich2
	ln -s ../mpich/lib/libmpi.so.12 $@/libmpich.so.12

$(MPI_DIR)/exercise-%: $(wildcard tests/mpi/exercise/*) | mpi-tools
	@mkdir -p $(@D)
	$(MPI_CC_$*) $(MPI_CFLAGS) -o $@ $(filter %.c,$^)

$(MPI_DIR)/stranger: tests/mpi/stranger.c | provider-tools
	@mkdir -p $(@D)
	$(CC) $(MPI_CFLAGS) -o $@ $< -lfabric
