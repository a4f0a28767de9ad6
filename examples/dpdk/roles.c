#include "roles.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const uint64_t LINGER_NS = 5000000000;

cambric_error explain(cambric_domain domain, cambric_status status) {
    cambric_error error = CAMBRIC_INIT(cambric_error);
    cambric_last_error(domain, &error);
    if (error.status != status) snprintf(error.text, sizeof error.text, "%s", cambric_status_text(status));
    return error;
}

cambric_status must(cambric_domain domain, cambric_status status) {
    if (status >= 0) return status;
    fprintf(stderr, "%s\n", explain(domain, status).text);
    exit(1);
}

cambric_completion next(cambric_domain domain) {
    cambric_completion done = CAMBRIC_INIT(cambric_completion);
    while (must(domain, cambric_next_completion(domain, &done)) == CAMBRIC_NOT_YET) cambric_poll(domain);
    must(domain, done.status);
    return done;
}

int leave(cambric_domain domain) {
    cambric_status status;
    while ((status = cambric_drain_within(domain, LINGER_NS)) == CAMBRIC_NOT_YET) cambric_poll(domain);
    if (status < 0) fprintf(stderr, "some messages may not have arrived: %s\n", explain(domain, status).text);
    return cambric_close(domain) != CAMBRIC_OK;
}

static int ask(cambric_domain domain, const char *address, const char *text) {
    const cambric_options options = {.size = sizeof options, .timeout_ns = PATIENCE_NS};
    const size_t len = strlen(text);
    char *answer = calloc(len + 1, 1);
    cambric_peer server;
    must(domain, cambric_insert_peer(domain, address, &server));
    must(domain, cambric_receive(domain, server, 1, 0, answer, len, &options, NULL));
    must(domain, cambric_send(domain, server, 1, text, len, &options, NULL));
    next(domain);
    next(domain);
    puts(answer);
    free(answer);
    return leave(domain);
}

int play(cambric_domain domain, int count, char **words) {
    setlinebuf(stdout);
    if (count == 1 && !strcmp(words[0], "echo")) return serve(domain);
    if (count == 3 && !strcmp(words[0], "ask")) return ask(domain, words[1], words[2]);
    if (count == 1 && !strcmp(words[0], "follow")) return follow(domain);
    if (count == 3 && !strcmp(words[0], "lead") && atof(words[2]) > 0) return lead(domain, words[1], atof(words[2]));
    fputs("the role is one of: " ROLES_USAGE "\n", stderr);
    return 2;
}
