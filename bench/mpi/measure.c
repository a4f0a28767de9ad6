/* measure TEST...: prints a line for each test: its name, the microseconds that one operation takes
 * in the median batch, and the nanoseconds that a cache line took to cross before and after.
 * A test is KIND-BYTES. Two ranks do `latency` and `stream`, and any number the other kinds. */
#include <fcntl.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_BATCHES = 1000, WINDOW = 64, LONG_WINDOW = 16, LONG = 65536, NEIGHBOURS = 4, CROSSINGS = 1000 };
/* Batches are short, so that most of them run without an interruption. */
static const double BATCH_SECONDS = 0.002, TEST_SECONDS = 0.08;

static int rank, ranks, size;
static char *out, *in;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "measure: %s\n", what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* Each of these does one round, and says how many operations that was. */

static int latency(void) {
    if (rank == 0) MPI_Send(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(in, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(out, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
    return 2;
}

static int window(void) { return size > LONG ? LONG_WINDOW : WINDOW; }

/* The receiver posts a window of receives, each with a buffer of its own, and then asks for them. */
static int stream(void) {
    MPI_Request requests[WINDOW];
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < window(); i++) MPI_Isend(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
    } else {
        for (int i = 0; i < window(); i++)
            MPI_Irecv(in + (size_t)i * size, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
        MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
    }
    MPI_Waitall(window(), requests, MPI_STATUSES_IGNORE);
    return window();
}

static int allreduce(void) {
    MPI_Allreduce(out, in, size / 8, MPI_UINT64_T, MPI_MAX, MPI_COMM_WORLD);
    return 1;
}

static int alltoall(void) {
    MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
    return 1;
}

/* The ranks form a torus that is two wide. */
static int halo(void) {
    int neighbours[NEIGHBOURS] = {rank ^ 1, rank ^ 1, (rank + 2) % ranks, (rank + ranks - 2) % ranks};
    MPI_Request requests[2 * NEIGHBOURS];
    for (int i = 0; i < NEIGHBOURS; i++)
        MPI_Irecv(in + (size_t)i * size, size, MPI_BYTE, neighbours[i], i ^ 1, MPI_COMM_WORLD, &requests[i]);
    for (int i = 0; i < NEIGHBOURS; i++)
        MPI_Isend(out, size, MPI_BYTE, neighbours[i], i, MPI_COMM_WORLD, &requests[NEIGHBOURS + i]);
    MPI_Waitall(2 * NEIGHBOURS, requests, MPI_STATUSES_IGNORE);
    return 1;
}

static const struct {
    const char *name;
    int (*round)(void);
} KINDS[] = {{"latency", latency}, {"stream", stream}, {"allreduce", allreduce}, {"alltoall", alltoall}, {"halo", halo}};

static int by_value(const void *one, const void *other) {
    double difference = *(const double *)one - *(const double *)other;
    return (difference > 0) - (difference < 0);
}

static double median_seconds(int (*round)(void)) {
    double times[MOST_BATCHES], end = MPI_Wtime() + TEST_SECONDS;
    int batches = 0;
    for (int rounds = 1; rounds;) {
        double start = MPI_Wtime(), operations = 0;
        for (int i = 0; i < rounds; i++) operations += round();
        /* The slowest rank's time, so that one that is ahead of its peers does not flatter. */
        double own[] = {MPI_Wtime() - start, MPI_Wtime() > end}, all[2];
        MPI_Allreduce(own, all, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        if (!batches && all[0] < BATCH_SECONDS) {
            rounds *= 2;
            continue;
        }
        times[batches++] = all[0] / operations;
        if (batches == MOST_BATCHES || (all[1] && batches >= 3)) rounds = 0;
    }
    qsort(times, batches, sizeof *times, by_value);
    return times[batches / 2];
}

/* It is 0 unless the job is two ranks, which are then on one host and on a CPU each. */
static double crossing_nanoseconds(void) {
    static _Atomic long *line;
    static long count;
    if (ranks != 2) return 0;
    if (!line) {
        int file = open("/dev/shm/measure-line", O_RDWR | O_CREAT, 0600);
        require(file >= 0 && !ftruncate(file, sizeof *line), "cannot open the probe's file");
        line = mmap(NULL, sizeof *line, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        require(line != MAP_FAILED, "cannot map the probe's file");
        *line = 0;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    double least = 1;
    for (int attempt = 0; attempt < 4; attempt++) {
        double start = MPI_Wtime();
        for (long end = count + CROSSINGS; count < end; count += 2) {
            while (*line != count + rank) {}
            atomic_store_explicit(line, count + rank + 1, memory_order_release);
        }
        if (MPI_Wtime() - start < least) least = MPI_Wtime() - start;
    }
    return least / CROSSINGS * 1e9;
}

static void measure(const char *test, int (*round)(void)) {
    size_t parts = round == stream ? window() : round == alltoall ? ranks : round == halo ? NEIGHBOURS : 1;
    out = malloc(parts * size), in = calloc(parts, size);
    require(out && in, "no memory");
    for (size_t place = 0; place < parts * size; place++) out[place] = (char)(place % size % 251 + 1);
    for (int warm_up = 0; warm_up < 3; warm_up++) round();
    memset(in, 0, parts * size);
    double before = crossing_nanoseconds(), seconds = median_seconds(round), after = crossing_nanoseconds();
    require((round == stream && rank == 0) || !memcmp(in, out, parts * size), "the wrong bytes came");
    if (rank == 0) printf("measured %s %.5f %.0f %.0f\n", test, seconds * 1e6, before, after);
    free(out);
    free(in);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int i = 1; i < argc; i++) {
        char name[16];
        size_t kind = 0, kinds = sizeof KINDS / sizeof *KINDS;
        require(sscanf(argv[i], "%15[a-z]-%d", name, &size) == 2 && size > 0, "a test is KIND-BYTES");
        while (kind < kinds && strcmp(KINDS[kind].name, name)) kind++;
        require(kind < kinds, "there is no test of this kind");
        require(ranks % 2 == 0 && (ranks == 2 || kind > 1), "the test does not suit this many ranks");
        measure(argv[i], KINDS[kind].round);
    }
    return MPI_Finalize();
}
