/* pingpong SIZE...: for each size, prints it and the median half round trip in microseconds. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Batches are short, so that most of them run without an interruption. */
enum { BATCHES = 301, WARM_UPS = 50 };

static int by_value(const void *one, const void *other) {
    double difference = *(const double *)one - *(const double *)other;
    return (difference > 0) - (difference < 0);
}

static double half_round_trip(int rank, const char *out, char *in, int size) {
    int trips = 1 + 200000 / (size + 1000), peer = !rank;
    double start = MPI_Wtime();
    for (int trip = 0; trip < trips; trip++) {
        if (rank == 0) MPI_Send(out, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
        MPI_Recv(in, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) MPI_Send(out, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
    }
    return (MPI_Wtime() - start) / trips / 2 * 1e6;
}

static double measure(int rank, int size) {
    char *out = malloc(size + 1), *in = calloc(size + 1, 1);
    double times[BATCHES];
    if (!out || !in) MPI_Abort(MPI_COMM_WORLD, 1);
    for (int place = 0; place < size; place++) out[place] = (char)(place % 251 + 1);
    for (int batch = 0; batch < WARM_UPS; batch++) half_round_trip(rank, out, in, size);
    for (int batch = 0; batch < BATCHES; batch++) times[batch] = half_round_trip(rank, out, in, size);
    if (memcmp(out, in, size)) MPI_Abort(MPI_COMM_WORLD, 1);
    free(out);
    free(in);
    qsort(times, BATCHES, sizeof *times, by_value);
    return times[BATCHES / 2];
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 1; i < argc; i++) {
        double time = measure(rank, atoi(argv[i]));
        if (rank == 0) printf("%s %.4f\n", argv[i], time);
    }
    return MPI_Finalize();
}
