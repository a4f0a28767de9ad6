/* exercise PART...: runs parts of MPI on every rank and checks each result. Rank 0 then prints how
 * many bytes went between ranks, at the least. */
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "exercise.h"

static const struct {
    const char *name;
    void (*run)(void);
} PARTS[] = {
    {"sizes", sizes},     {"wildcards", wildcards}, {"probes", probes},
    {"cancels", cancels}, {"absence", absence},     {"threads", threads},
    {"crowd", crowd},     {"stream", stream},       {"burst", burst},
    {"windows", windows}, {"one-sided", one_sided}, {"collectives", collectives},
};

int rank, ranks, left, right;
static atomic_ullong carried;

void refuted(const char *file, int line, const char *claim) {
    fprintf(stderr, "rank %d: %s:%d: expected %s\n", rank, file, line, claim);
    MPI_Abort(WORLD, 1);
    abort();
}

static char pattern_at(size_t place, int seed) {
    return (char)(((uint32_t)place + (uint32_t)seed * 7919u) * 2654435761u >> 24);
}

char *patterned(size_t len, int seed) {
    char *bytes = malloc(len + 1);
    EXPECT(bytes);
    for (size_t place = 0; place < len; place++) bytes[place] = pattern_at(place, seed);
    return bytes;
}

void expect_pattern(const char *bytes, size_t len, int seed) {
    for (size_t place = 0; place < len; place++) EXPECT(bytes[place] == pattern_at(place, seed));
    carried += len;
}

static void run_part(const char *name) {
    size_t part = 0;
    while (strcmp(PARTS[part].name, name)) EXPECT(++part < sizeof PARTS / sizeof *PARTS);
    PARTS[part].run();
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv) {
    /* Only a job that has threads asks for them, since that changes the provider's threading. */
    int wanted = MPI_THREAD_SINGLE, given;
    for (int i = 1; i < argc; i++)
        if (!strcmp(argv[i], "threads")) wanted = MPI_THREAD_MULTIPLE;
    if (getenv("NO_HUGE_PAGES") && prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)) return 1;

    MPI_Init_thread(&argc, &argv, wanted, &given);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    EXPECT(given >= wanted && ranks > 1);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    for (int i = 1; i < argc; i++) run_part(argv[i]);

    unsigned long long own = carried, total;
    MPI_Reduce(&own, &total, 1, MPI_UNSIGNED_LONG_LONG, MPI_SUM, 0, WORLD);
    if (rank == 0) printf("verified %llu bytes\n", total);
    return MPI_Finalize();
}
