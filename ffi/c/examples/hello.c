// Sends a message to itself, over shared memory.
#include <cambric.h>
#include <stdio.h>
#include <stdlib.h>

static void check(cambric_status status) {
    if (status != CAMBRIC_OK) {
        fprintf(stderr, "hello: %s\n", cambric_status_text(status));
        exit(1);
    }
}

int main(void) {
    cambric_domain domain;
    check(cambric_open((const char *[]){"transport=shm", NULL}, &domain, NULL));

    char address[CAMBRIC_ADDRESS_SIZE], text[64];
    cambric_peer peer, nobody = {0};
    check(cambric_address(domain, nobody, address, sizeof address)); // Give this to a peer.
    check(cambric_insert_peer(domain, address, &peer));

    check(cambric_receive(domain, peer, 7, 0, text, sizeof text, NULL, NULL));
    check(cambric_inject(domain, peer, 7, "hello, world", 12, NULL));

    cambric_completion done = CAMBRIC_INIT(cambric_completion);
    check(cambric_wait(domain, 30000000000));
    check(cambric_next_completion(domain, &done));
    check(done.status);
    printf("%.*s\n", (int)done.len, text);
    check(cambric_close(domain));
}
