// The same roles on the hosted library's UDP device, to compare with.
#include <stdio.h>

#include "roles.h"

int main(int count, char **words) {
    if (count < 3) {
        fputs("usage: cambric-udp IP:PORT " ROLES_USAGE "\n", stderr);
        return 2;
    }
    char bind[CAMBRIC_ADDRESS_SIZE];
    snprintf(bind, sizeof bind, "bind=%s", words[1]);
    cambric_error error = CAMBRIC_INIT(cambric_error);
    cambric_domain domain;
    if (cambric_open((const char *[]){"transport=udp", bind, NULL}, &domain, &error) < 0) {
        fprintf(stderr, "%s\n", error.text);
        return 1;
    }
    return play(domain, count - 2, words + 2);
}
