# DURATION is the race's length in seconds, and FILTER picks its series, such as FILTER='mpich|8 ranks'.
# The compilers are those of tests/mpi/mpi.mk. `race-mpi-run` builds nothing.

.PHONY: race-mpi race-mpi-build race-mpi-run count-provider

race-mpi: race-mpi-build ## Race Open MPI and MPICH on Cambric against their other transports (DURATION=200)
	@$(MAKE) --no-print-directory race-mpi-run

race-mpi-build: provider $(addprefix target/mpi/measure-,openmpi5 mpich)

race-mpi-run:
	@tests/tools/isolate bench/mpi/race $(or $(DURATION),200) '$(FILTER)'

count-provider: build provider target/mpi/overhead ## Count the instructions that the provider adds to a message
	@tests/tools/need-debian valgrind
	@tests/tools/isolate bench/mpi/count-instructions

target/mpi/measure-%: bench/mpi/measure.c | conda-mpi-tools
	@mkdir -p $(@D)
	$(MPI_CC_$*) $(MPI_CFLAGS) -o $@ $<

target/mpi/overhead: bench/mpi/overhead.c | provider-tools
	@mkdir -p $(@D)
	$(CC) $(MPI_CFLAGS) -o $@ $< -lfabric
