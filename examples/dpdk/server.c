// A request-reply server, which speaks as examples/unikernel/echo does. It claims every request as it
// comes, and serves each client's in order. A client that is slow holds up only its own, and one
// that is greedy runs out of credit, because a claimed request still counts against its sender.
#include <endian.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "roles.h"

enum { MAX_CLIENTS = 200, LONGEST = 1 << 20, REGION_SIZE = 64 + 4 * LONGEST };
// A request with this tag is answered with a description. Any other is answered with its own bytes,
// or with none if it is too long.
enum { DESCRIBE = 0 };

struct description {
    cambric_remote_region window;
    uint64_t longest;
};

struct request {
    STAILQ_ENTRY(request) link;
    cambric_claim claim;
    uint64_t tag, len;
    void *bytes;
};

// It is free once it has neither a peer nor a request.
struct client {
    cambric_peer peer;
    // Its own key to the region that all share, which ends when it leaves.
    cambric_region window;
    struct description description;
    // The first is being received or answered.
    STAILQ_HEAD(, request) requests;
};

struct server {
    cambric_domain domain;
    cambric_region region;
    cambric_counter writes;
    uint64_t answered;
    struct client clients[MAX_CLIENTS];
};

static const cambric_peer anyone;
static atomic_uint stops, reports;

static void on_signal(int number) {
    atomic_fetch_add(number == SIGUSR1 ? &reports : &stops, 1);
}

static int has_worked(const struct server *server, cambric_status status) {
    if (status < 0) printf("a request failed: %s\n", explain(server->domain, status).text);
    return status >= 0;
}

static struct client *find(struct server *server, cambric_peer peer) {
    for (struct client *client = server->clients; client < server->clients + MAX_CLIENTS; client++) {
        if (client->peer.bits == peer.bits && (peer.bits || STAILQ_EMPTY(&client->requests))) return client;
    }
    return NULL;
}

static struct client *admit(struct server *server, cambric_peer peer) {
    const cambric_region_options rights = {
        .size = sizeof rights, .rights = CAMBRIC_READABLE | CAMBRIC_WRITABLE, .counter = server->writes};
    struct client *client = find(server, (cambric_peer){0});
    if (!client) {
        puts("a request failed: there are too many clients");
        return NULL;
    }
    // No operation waits for an idle client, so nothing else would notice its end.
    if (!has_worked(server, cambric_watch(server->domain, peer, 1))) return NULL;
    must(server->domain, cambric_open_window(server->domain, server->region, 0, REGION_SIZE, &rights,
                                             &client->window, &client->description.window));
    client->peer = peer;
    client->description.longest = htole64(LONGEST);
    STAILQ_INIT(&client->requests);
    return client;
}

static void dismiss(struct server *server, const cambric_event *event) {
    struct client *client = find(server, event->peer);
    if (!client) return;
    const int is_down = event->kind == CAMBRIC_EVENT_PEER_DOWN;
    printf("a client left: %s\n", is_down ? explain(server->domain, event->status).text : "it restarted");
    must(server->domain, cambric_revoke(server->domain, client->window));
    client->peer.bits = 0;
}

// These two say whether an operation is now under way for the client's first request.
static int reply(struct server *server, struct client *client, const void *bytes, size_t len) {
    const cambric_options options = {.size = sizeof options, .context = (uintptr_t)client, .timeout_ns = PATIENCE_NS};
    const uint64_t tag = STAILQ_FIRST(&client->requests)->tag;
    return client->peer.bits &&
           has_worked(server, cambric_send(server->domain, client->peer, tag, bytes, len, &options, NULL));
}

static int start(struct server *server, struct client *client) {
    const cambric_options options = {.size = sizeof options, .context = (uintptr_t)client};
    struct request *request = STAILQ_FIRST(&client->requests);
    const int is_wanted = client->peer.bits && request->tag != DESCRIBE && request->len <= LONGEST;
    if (is_wanted && (request->bytes = malloc(request->len))) {
        const cambric_status status =
            cambric_receive_claimed(server->domain, request->claim, request->bytes, request->len, &options, NULL);
        if (has_worked(server, status)) return 1;
    }
    has_worked(server, cambric_discard(server->domain, request->claim));
    return reply(server, client, &client->description, request->tag == DESCRIBE ? sizeof client->description : 0);
}

static void end_request(struct client *client) {
    struct request *request = STAILQ_FIRST(&client->requests);
    STAILQ_REMOVE_HEAD(&client->requests, link);
    free(request->bytes);
    free(request);
}

// Ends a client's first request, and starts the next that can be.
static void move_on(struct server *server, struct client *client) {
    do {
        end_request(client);
    } while (!STAILQ_EMPTY(&client->requests) && !start(server, client));
}

static void claim_requests(struct server *server) {
    cambric_message message = CAMBRIC_INIT(cambric_message);
    cambric_claim claim;
    while (cambric_claim_message(server->domain, anyone, 0, UINT64_MAX, &message, &claim) == CAMBRIC_OK) {
        struct client *client = find(server, message.peer);
        if (!client) client = admit(server, message.peer);
        struct request *request = client ? malloc(sizeof *request) : NULL;
        if (!request) {
            has_worked(server, cambric_discard(server->domain, claim));
            continue;
        }
        *request = (struct request){.claim = claim, .tag = message.tag, .len = message.len};
        STAILQ_INSERT_TAIL(&client->requests, request, link);
        if (request == STAILQ_FIRST(&client->requests) && !start(server, client)) move_on(server, client);
    }
}

static void take_events(struct server *server) {
    cambric_event event = CAMBRIC_INIT(cambric_event);
    while (cambric_next_event(server->domain, &event) == CAMBRIC_OK) {
        if (event.kind != CAMBRIC_EVENT_PEER_STALLED) dismiss(server, &event);
    }
}

static void take_completions(struct server *server) {
    cambric_completion done = CAMBRIC_INIT(cambric_completion);
    while (cambric_next_completion(server->domain, &done) == CAMBRIC_OK) {
        // A client's write that carries data completes here too, with no context.
        struct client *client = (struct client *)(uintptr_t)done.context;
        if (!client) continue;
        if (has_worked(server, done.status)) {
            const void *bytes = STAILQ_FIRST(&client->requests)->bytes;
            if (done.kind == CAMBRIC_KIND_RECEIVE && reply(server, client, bytes, done.len)) continue;
            server->answered += done.kind == CAMBRIC_KIND_SEND;
        }
        move_on(server, client);
    }
}

static void report(const struct server *server) {
    cambric_stats stats = CAMBRIC_INIT(cambric_stats);
    cambric_pending pending[8] = {CAMBRIC_INIT(cambric_pending)};
    const size_t most = sizeof pending / sizeof *pending;
    cambric_count writes;
    size_t count;
    must(server->domain, cambric_get_stats(server->domain, &stats));
    must(server->domain, cambric_read_counter(server->domain, server->writes, &writes));
    must(server->domain, cambric_list_pending(server->domain, pending, most, &count));
    printf("%" PRIu64 " answered, %" PRIu64 " writes, %" PRIu32 " peers, %" PRIu64 " retransmits, %" PRIu64
           " strangers, %zu pending\n",
           server->answered, writes.successes, stats.peers.in_use, stats.retransmits, stats.strangers, count);
#ifdef ON_FRAMES
    cambric_drops drops = CAMBRIC_INIT(cambric_drops);
    must(server->domain, cambric_get_drops(server->domain, &drops));
    printf("dropped: %" PRIu64 " bad_checksum, %" PRIu64 " truncated, %" PRIu64 " not_ours, %" PRIu64
           " no_neighbour, %" PRIu64 " too_long\n",
           drops.bad_checksum, drops.truncated, drops.not_ours, drops.no_neighbour, drops.too_long);
#endif
    for (size_t at = 0; at < count && at < most; at++) printf("  %s\n", pending[at].text);
}

int serve(cambric_domain domain) {
    // A client that has gone will not be back at its port, so there is no waiting for it.
    const cambric_policy policy = {.size = sizeof policy, .flags = CAMBRIC_FAIL_FAST};
    struct server server = {.domain = domain};
    void *memory = calloc(1, REGION_SIZE);
    cambric_remote_region unused;
    must(domain, cambric_set_policy(domain, &policy));
    must(domain, cambric_open_counter(domain, &server.writes));
    must(domain, cambric_register(domain, memory, REGION_SIZE, 0, &server.region, &unused));
    signal(SIGINT, on_signal);
    signal(SIGTERM, on_signal);
    signal(SIGUSR1, on_signal);
    puts("serving");

    for (unsigned reported = 0; !stops;) {
        must(domain, cambric_poll(domain));
        take_events(&server);
        claim_requests(&server);
        take_completions(&server);
        if (reported != reports) {
            reported = reports;
            report(&server);
        }
    }
    report(&server);
    // Replies that are on their way use the clients' memory until this returns.
    const int status = leave(domain);
    for (struct client *client = server.clients; client < server.clients + MAX_CLIENTS; client++) {
        while (!STAILQ_EMPTY(&client->requests)) end_request(client);
    }
    free(memory);
    return status;
}
