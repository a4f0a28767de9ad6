/* Parts that wait for something outside MPI, which they learn of through files in $SIGNALS. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "exercise.h"

enum { LEN = 100, PAUSE_US = 20000, BURST = 3 };

static int folder(void) {
    static int opened = -1;
    EXPECT(getenv("SIGNALS"));
    if (opened < 0) opened = open(getenv("SIGNALS"), O_RDONLY | O_DIRECTORY);
    EXPECT(opened >= 0);
    return opened;
}

static void announce(const char *name) { EXPECT(close(openat(folder(), name, O_CREAT, 0600)) == 0); }

static bool is_announced(const char *name) { return faccessat(folder(), name, F_OK, 0) == 0; }

static void send_numbered(int number, int tag) {
    char *out = patterned(LEN, number);
    MPI_Send(out, LEN, MPI_BYTE, ranks - 1, tag, WORLD);
    free(out);
}

/* Takes the next message from anyone, which must be this one from rank 0, and returns its tag. */
static int receive_numbered(int number) {
    char in[LEN];
    MPI_Status status;
    for (int found = 0; !found; usleep(1000))
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, MPI_STATUS_IGNORE);
    MPI_Recv(in, LEN, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
    EXPECT(status.MPI_SOURCE == 0);
    expect_pattern(in, LEN, number);
    return status.MPI_TAG;
}

/* Numbered messages flow from `started` until `finished`. None may be lost, and no other may come. */
void stream(void) {
    bool is_last = false;
    for (int number = 0; !is_last && rank == 0; number++) {
        int found;
        is_last = is_announced("finished");
        send_numbered(number, is_last);
        MPI_Iprobe(ranks - 1, 0, WORLD, &found, MPI_STATUS_IGNORE);
        usleep(PAUSE_US);
    }
    for (int number = 0; !is_last && rank == ranks - 1; number++) {
        is_last = receive_numbered(number);
        announce("started");
    }
}

/* Sends that have returned arrive while their sender computes. */
void burst(void) {
    MPI_Barrier(WORLD);
    for (int number = 0; number < BURST; number++) {
        if (rank == 0) send_numbered(number, 0);
        if (rank == ranks - 1) receive_numbered(number);
    }
    if (rank == ranks - 1) announce("received");
    while (rank == 0 && !is_announced("received")) usleep(1000);
}
