#include "roles.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

cambric_status must(cambric_domain domain, cambric_status status) {
    if (status >= 0) return status;
    cambric_error error = CAMBRIC_INIT(cambric_error);
    cambric_last_error(domain, &error);
    fprintf(stderr, "%s\n", error.status == status ? error.text : cambric_status_text(status));
    exit(1);
}

int play(cambric_domain domain, int count, char **words) {
    setlinebuf(stdout);
    if (count == 1 && !strcmp(words[0], "echo")) {
        echo(domain);
    } else if (count == 1 && !strcmp(words[0], "follow")) {
        follow(domain);
    } else if (count == 3 && !strcmp(words[0], "lead") && atof(words[2]) > 0) {
        lead(domain, words[1], atof(words[2]));
    } else {
        fputs("the role is one of: " ROLES_USAGE "\n", stderr);
        return 2;
    }
    while (must(domain, cambric_drain(domain)) == CAMBRIC_NOT_YET) cambric_poll(domain);
    return must(domain, cambric_close(domain));
}
