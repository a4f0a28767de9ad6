/* Point-to-point messages. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include "exercise.h"

enum { LONG = 300000, FLOOD = 500, THREADS = 4, CROWD = 200000 };

static int length_of(const MPI_Status *status) {
    int len;
    MPI_Get_count(status, MPI_BYTE, &len);
    return len;
}

/* Sends to the right and receives from the left, with the receive posted first or last. */
static void pass_on(int len, int tag, bool is_expected) {
    char *out = patterned(len, rank + tag), *in = patterned(len, -1);
    MPI_Request requests[2];
    MPI_Status statuses[2];
    if (is_expected) {
        MPI_Irecv(in, len, MPI_BYTE, left, tag, WORLD, &requests[0]);
        MPI_Issend(out, len, MPI_BYTE, right, tag, WORLD, &requests[1]);
    } else {
        MPI_Isend(out, len, MPI_BYTE, right, tag, WORLD, &requests[1]);
        MPI_Probe(left, tag, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(in, len, MPI_BYTE, left, tag, WORLD, &requests[0]);
    }
    MPI_Waitall(2, requests, statuses);
    EXPECT(length_of(&statuses[0]) == len);
    expect_pattern(in, len, left + tag);
    free(out);
    free(in);
}

static void truncation(void) {
    char *out = patterned(LONG, rank), in[101] = {[100] = 42};
    MPI_Request send;
    int class;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Isend(out, LONG, MPI_BYTE, right, 0, WORLD, &send);
    MPI_Error_class(MPI_Recv(in, 100, MPI_BYTE, left, 0, WORLD, MPI_STATUS_IGNORE), &class);
    EXPECT(class == MPI_ERR_TRUNCATE && in[100] == 42);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    free(out);
}

/* Lengths on each side of every change of protocol. */
void sizes(void) {
    static const int LENGTHS[] = {0,    1,    32,    33,    1400,   1500,   4096,
                                  4097, 9000, 65536, 65537, 131071, 131072, 1 << 20};
    for (size_t i = 0; i < sizeof LENGTHS / sizeof *LENGTHS; i++) {
        pass_on(LENGTHS[i], 1, true);
        pass_on(LENGTHS[i], 2, false);
    }
    truncation();
}

static int flood_length(int number) { return number % 100 == 50 ? 70000 : number % 64; }

/* Every rank floods rank 0, which must get each one's messages in the order sent. */
void wildcards(void) {
    if (rank != 0) {
        for (int number = 0; number < FLOOD; number++) {
            char *out = patterned(flood_length(number), rank + number);
            MPI_Send(out, flood_length(number), MPI_BYTE, 0, number, WORLD);
            free(out);
        }
        return;
    }
    int *next = calloc(ranks, sizeof *next);
    char *in = patterned(LONG, -1);
    for (int i = 0; i < FLOOD * (ranks - 1); i++) {
        MPI_Status status;
        MPI_Recv(in, LONG, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        int number = next[status.MPI_SOURCE]++;
        EXPECT(status.MPI_TAG == number && length_of(&status) == flood_length(number));
        expect_pattern(in, flood_length(number), status.MPI_SOURCE + number);
    }
    free(next);
    free(in);
}

/* A matched probe takes its message out of the way of the one behind it. */
void probes(void) {
    char *out = patterned(LONG, rank), *in = patterned(LONG, -1);
    MPI_Request sends[2];
    MPI_Message claimed;
    MPI_Status status;
    int found;
    MPI_Isend(out, LONG, MPI_BYTE, right, 5, WORLD, &sends[0]);
    MPI_Isend(out, 10, MPI_BYTE, right, 5, WORLD, &sends[1]);

    do MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
    while (!found);
    EXPECT(status.MPI_SOURCE == left && status.MPI_TAG == 5 && length_of(&status) == LONG);
    MPI_Iprobe(left, 6, WORLD, &found, MPI_STATUS_IGNORE);
    EXPECT(!found);

    MPI_Mprobe(left, 5, WORLD, &claimed, &status);
    EXPECT(length_of(&status) == LONG);
    MPI_Recv(in, LONG, MPI_BYTE, left, 5, WORLD, &status);
    EXPECT(length_of(&status) == 10);
    MPI_Mrecv(in, LONG, MPI_BYTE, &claimed, MPI_STATUS_IGNORE);
    expect_pattern(in, LONG, left);

    MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
    free(out);
    free(in);
}

/* A cancelled receive must leave its buffer alone, and its message to the next receive. */
void cancels(void) {
    const int sources[] = {left, MPI_ANY_SOURCE};
    int untouched = -1;
    for (int i = 0; i < 2; i++) {
        MPI_Request receive;
        MPI_Status status;
        int was_cancelled;
        MPI_Irecv(&untouched, 1, MPI_INT, sources[i], 7, WORLD, &receive);
        MPI_Cancel(&receive);
        MPI_Wait(&receive, &status);
        MPI_Test_cancelled(&status, &was_cancelled);
        EXPECT(was_cancelled);
    }
    MPI_Barrier(WORLD);
    pass_on(sizeof untouched, 7, true);
    EXPECT(untouched == -1);
}

/* Rank 0 posts all of its receives before anything is sent. */
void crowd(void) {
    char *bytes = patterned(CROWD, rank);
    MPI_Request *receives = calloc(CROWD, sizeof *receives);
    for (int i = 0; i < CROWD && rank == 0; i++) MPI_Irecv(&bytes[i], 1, MPI_BYTE, 1, 0, WORLD, &receives[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < CROWD && rank == 1; i++) MPI_Send(&bytes[i], 1, MPI_BYTE, 0, 0, WORLD);
    if (rank == 0) {
        MPI_Waitall(CROWD, receives, MPI_STATUSES_IGNORE);
        expect_pattern(bytes, CROWD, 1);
    }
    free(receives);
    free(bytes);
}

/* A rank that computes for longer than FI_CAMBRIC_TIMEOUT is not dead. */
void absence(void) {
    const char *timeout = getenv("FI_CAMBRIC_TIMEOUT");
    EXPECT(timeout);
    /* Before its first message, and after it. */
    for (int round = 0; round < 2; round++) {
        if (rank == 1) sleep(atoi(timeout) + 1);
        pass_on(LONG, 8, true);
    }
}

static void *converse(void *number) {
    for (int round = 0; round < 20; round++)
        pass_on(round % 5 ? round : LONG, 100 + (int)(intptr_t)number, round % 2);
    return NULL;
}

void threads(void) {
    pthread_t all[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        EXPECT(pthread_create(&all[i], NULL, converse, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(all[i], NULL);
}
