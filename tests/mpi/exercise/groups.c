/* Collectives and one-sided operations. */
#include <stdlib.h>
#include <string.h>

#include "exercise.h"

enum { BLOCK = 5000, NUMBERS = 10000, ADDITIONS = 20 };
/* So long that the bytes of everything else cannot make up for it, if it went another way. */
enum { WINDOW = 2 << 20 };

static void broadcast(void) {
    char *bytes = patterned(100000, rank);
    MPI_Bcast(bytes, 100000, MPI_BYTE, 1, WORLD);
    if (rank != 1) expect_pattern(bytes, 100000, 1);
    free(bytes);
}

static void all_to_all(void) {
    char *out = patterned((size_t)ranks * BLOCK, -1), *in = patterned((size_t)ranks * BLOCK, -1);
    for (int to = 0; to < ranks; to++) {
        char *block = patterned(BLOCK, rank * ranks + to);
        memcpy(out + to * BLOCK, block, BLOCK);
        free(block);
    }
    MPI_Alltoall(out, BLOCK, MPI_BYTE, in, BLOCK, MPI_BYTE, WORLD);
    for (int from = 0; from < ranks; from++)
        if (from != rank) expect_pattern(in + from * BLOCK, BLOCK, from * ranks + rank);
    free(out);
    free(in);
}

static void reductions(void) {
    static int numbers[NUMBERS];
    MPI_Request reduction;
    for (int i = 0; i < NUMBERS; i++) numbers[i] = i + rank;
    MPI_Iallreduce(MPI_IN_PLACE, numbers, NUMBERS, MPI_INT, MPI_SUM, WORLD, &reduction);
    MPI_Wait(&reduction, MPI_STATUS_IGNORE);
    for (int i = 0; i < NUMBERS; i++) EXPECT(numbers[i] == i * ranks + ranks * (ranks - 1) / 2);

    MPI_Comm half;
    int highest;
    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    MPI_Allreduce(&rank, &highest, 1, MPI_INT, MPI_MAX, half);
    EXPECT(highest % 2 == rank % 2 && highest >= ranks - 2);
    MPI_Comm_free(&half);
}

void collectives(void) {
    broadcast();
    all_to_all();
    reductions();
}

static void put_and_get(void) {
    char *exposed = patterned(WINDOW, -1), *own = patterned(WINDOW, rank);
    MPI_Win window;
    /* Open MPI would serve MPI_Win_allocate from its own shared memory. */
    MPI_Win_create(exposed, WINDOW, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(own, WINDOW, MPI_BYTE, right, 0, WINDOW, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    expect_pattern(exposed, WINDOW, left);
    MPI_Get(own, WINDOW, MPI_BYTE, left, 0, WINDOW, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    expect_pattern(own, WINDOW, (left + ranks - 1) % ranks);
    MPI_Win_free(&window);
    free(exposed);
    free(own);
}

/* Every rank takes tickets from rank 0, adds to a sum there, and tries to win one election. */
static void atomics(void) {
    enum { TICKET, SUM, LEAST, WINNER, WORDS };
    const long one = 1, nobody = 0, candidate = rank + 1, negative = -candidate;
    long *words = calloc(WORDS, sizeof *words), ticket, tickets = 0, holder;
    MPI_Win window;
    MPI_Win_create(words, WORDS * sizeof *words, sizeof *words, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < ADDITIONS; i++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, TICKET, MPI_SUM, window);
        MPI_Accumulate(&candidate, 1, MPI_LONG, 0, SUM, 1, MPI_LONG, MPI_SUM, window);
        MPI_Win_flush(0, window);
        tickets += ticket;
    }
    MPI_Accumulate(&negative, 1, MPI_LONG, 0, LEAST, 1, MPI_LONG, MPI_MIN, window);
    MPI_Compare_and_swap(&candidate, &nobody, &holder, MPI_LONG, 0, WINNER, window);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);

    long totals[2] = {tickets, holder == nobody}, issued = ranks * ADDITIONS;
    MPI_Allreduce(MPI_IN_PLACE, totals, 2, MPI_LONG, MPI_SUM, WORLD);
    EXPECT(totals[0] == issued * (issued - 1) / 2 && totals[1] == 1);
    EXPECT(rank != 0 || words[SUM] == ADDITIONS * ranks * (ranks + 1) / 2);
    EXPECT(rank != 0 || words[LEAST] == -ranks);
    free(words);
}

void one_sided(void) {
    put_and_get();
    atomics();
}

static void dynamic_window(void) {
    char *attached = patterned(BLOCK, -1), *own = patterned(BLOCK, rank);
    MPI_Aint place, right_place;
    MPI_Win window;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, attached, BLOCK);
    MPI_Get_address(attached, &place);
    MPI_Sendrecv(&place, 1, MPI_AINT, left, 0, &right_place, 1, MPI_AINT, right, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Win_fence(0, window);
    MPI_Put(own, BLOCK, MPI_BYTE, right, right_place, BLOCK, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    expect_pattern(attached, BLOCK, left);
    MPI_Win_detach(window, attached);
    MPI_Win_free(&window);
    free(attached);
    free(own);
}

/* Its bytes bypass the network, but the wrong launch line keeps it from being made. */
static void shared_window(void) {
    MPI_Comm host;
    MPI_Win window;
    MPI_Aint len;
    int *own, *first, unit, lowest;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
    MPI_Allreduce(&rank, &lowest, 1, MPI_INT, MPI_MIN, host);
    MPI_Win_allocate_shared(sizeof *own, sizeof *own, MPI_INFO_NULL, host, &own, &window);
    *own = 100 + rank;
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, 0, &len, &unit, &first);
    EXPECT(*first == 100 + lowest);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    MPI_Comm_free(&host);
}

void windows(void) {
    dynamic_window();
    shared_window();
}
