/* Address vectors, names, and who is admitted. */
#include <arpa/inet.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

/* Sends a byte from `a`, and returns the address that `b` sees it come from. */
static fi_addr_t pass_byte(fi_addr_t to) {
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    ssize_t read;
    char byte = 0;
    OK(fi_recv(b.endpoint, &byte, 1, NULL, FI_ADDR_UNSPEC, NULL));
    POST(fi_inject(a.endpoint, "y", 1, to));
    RETRY(read, fi_cq_readfrom(b.queue, &entry, 1, &source));
    EXPECT(read == 1 && byte == 'y');
    return source;
}

static struct fi_info *socket_hints(void) {
    struct fi_info *hints = hints_for(FI_EP_RDM);
    hints->addr_format = FI_SOCKADDR_IN;
    return hints;
}

TEST(a_name_has_at_most_48_bytes) {
    size_t len = 0;
    open_both();
    RETURNS(-FI_ETOOSMALL, fi_getname(&a.endpoint->fid, NULL, &len));
    EXPECT(len <= 48);
}

TEST(a_removed_address_is_refused_until_it_is_inserted_again) {
    char name[FI_NAME_MAX];
    fi_addr_t number = 0;
    open_both();
    OK(fi_av_lookup(a.addresses, number, name, &(size_t){sizeof name}));
    OK(fi_av_remove(a.addresses, &number, 1, 0));
    RETURNS(-FI_EINVAL, fi_av_remove(a.addresses, &number, 1, 0));
    RETURNS(-FI_EINVAL, fi_av_lookup(a.addresses, number, NULL, &(size_t){0}));
    RETURNS(-FI_EINVAL, fi_inject(a.endpoint, "x", 1, number));
    RETURNS(-FI_EINVAL, fi_inject(a.endpoint, "x", 1, 1ull << 40));
    RETURNS(1, fi_av_insert(a.addresses, name, 1, &number, 0, NULL));
    OK(pass_byte(number));
}

TEST(a_name_that_is_inserted_three_times_is_removed_three_times) {
    fi_addr_t number = 0;
    open_both();
    for (int i = 0; i < 2; i++) OK(tell(&a, b.endpoint));
    for (int i = 0; i < 3; i++) {
        OK(pass_byte(number));
        OK(fi_av_remove(a.addresses, &number, 1, 0));
    }
    RETURNS(-FI_EINVAL, fi_inject(a.endpoint, "x", 1, number));
}

static const char *text_of(fi_addr_t number) {
    static char text[100];
    struct sockaddr_in socket;
    OK(fi_av_lookup(a.addresses, number, &socket, &(size_t){sizeof socket}));
    return fi_av_straddr(a.addresses, &socket, text, &(size_t){sizeof text});
}

TEST(socket_addresses_have_libfabrics_text_forms) {
    struct fi_info *info;
    fi_addr_t number;
    if (!has_ip()) return;
    OK(fi_getinfo(INTERFACE, "fi_sockaddr://127.0.0.1:7000?qos=3", NULL, 0, socket_hints(), &info));
    EXPECT(ntohs(((struct sockaddr_in *)info->dest_addr)->sin_port) == 7000);
    OK(fi_getinfo(INTERFACE, "fi_sockaddr_in://:7001", NULL, FI_SOURCE, socket_hints(), &info));
    EXPECT(ntohs(((struct sockaddr_in *)info->src_addr)->sin_port) == 7001);
    RETURNS(-FI_ENODATA, fi_getinfo(INTERFACE, "fi_sockaddr_in6://[::1]:7000", NULL, 0, socket_hints(), &info));
    RETURNS(-FI_ENODATA, fi_getinfo(INTERFACE, "fi_sockaddr_in://127.0.0.1:1", "2", 0, socket_hints(), &info));

    prepare(&a, info_for(socket_hints()), FI_CQ_FORMAT_TAGGED);
    RETURNS(1, fi_av_insertsvc(a.addresses, " FI_SOCKADDR_IN://127.0.0.1:7000\n", NULL, &number, 0, NULL));
    EXPECT(!strcmp(text_of(number), "fi_sockaddr_in://127.0.0.1:7000"));
    RETURNS(1, fi_av_insertsvc(a.addresses, "localhost", "http", &number, 0, NULL));
    EXPECT(!strcmp(text_of(number), "fi_sockaddr_in://127.0.0.1:80"));

    struct fi_info *hints = socket_hints();
    char text[100];
    hints->addr_format = FI_SOCKADDR_IN6;
    OK(fi_getinfo(INTERFACE, "fi_sockaddr_in6://[::1]:7000", NULL, 0, hints, &info));
    prepare(&b, info, FI_CQ_FORMAT_TAGGED);
    fi_av_straddr(b.addresses, info->dest_addr, text, &(size_t){sizeof text});
    EXPECT(!strcmp(text, "fi_sockaddr_in6://[::1]:7000"));
}

TEST(a_range_of_nodes_and_services_is_inserted_in_order) {
    fi_addr_t numbers[4];
    int error;
    if (!has_ip()) return;
    prepare(&a, info_for(socket_hints()), FI_CQ_FORMAT_TAGGED);
    RETURNS(4, fi_av_insertsym(a.addresses, "127.0.0.255", 2, "5000", 2, numbers, 0, NULL));
    EXPECT(numbers[3] == 3 && !strcmp(text_of(1), "fi_sockaddr_in://127.0.0.255:5001"));
    EXPECT(!strcmp(text_of(2), "fi_sockaddr_in://127.0.1.0:5000"));
    RETURNS(-FI_EINVAL, fi_av_insertsym(a.addresses, "localhost", 2, "1", 1, numbers, 0, NULL));
    RETURNS(0, fi_av_insertsvc(a.addresses, "127.0.0.1", "65536", numbers, FI_SYNC_ERR, &error));
    EXPECT(numbers[0] == FI_ADDR_NOTAVAIL && error == FI_EADDRNOTAVAIL);
}

static void prepare_with_key(struct end *end, const char *key) {
    struct fi_info *hints = has_ip() ? socket_hints() : hints_for(FI_EP_RDM);
    hints->ep_attr->auth_key = (uint8_t *)strdup(key);
    hints->ep_attr->auth_key_size = strlen(key);
    prepare(end, info_for(hints), FI_CQ_FORMAT_TAGGED);
}

static void expect_refusal(void) {
    char byte;
    OK(fi_recv(b.endpoint, &byte, 1, NULL, FI_ADDR_UNSPEC, NULL));
    OK(fi_send(a.endpoint, "x", 1, NULL, 0, NULL));
    RETURNS(FI_EKEYREJECTED, next_error(&a).err);
    EXPECT(stays_empty(b.queue));
}

TEST(an_authorisation_key_admits_those_who_share_it) {
    prepare_with_key(&a, "sesame");
    prepare_with_key(&b, "sesame");
    introduce();
    OK(pass_byte(0));
}

static void prepare_with_domain_key(struct end *end, const char *key) {
    struct fi_info *hints = has_ip() ? socket_hints() : hints_for(FI_EP_RDM);
    hints->domain_attr->auth_key = (uint8_t *)strdup(key);
    hints->domain_attr->auth_key_size = strlen(key);
    prepare(end, info_for(hints), FI_CQ_FORMAT_TAGGED);
}

TEST(a_domains_authorisation_key_is_that_of_its_endpoints) {
    prepare_with_domain_key(&a, "sesame");
    prepare_with_key(&b, "sesame");
    introduce();
    OK(pass_byte(0));
}

TEST(another_authorisation_key_is_refused) {
    prepare_with_key(&a, "barley");
    prepare_with_key(&b, "sesame");
    introduce();
    expect_refusal();
}

static struct fid_av *open_named(struct end *end, uint64_t flags, int wanted) {
    static char name[40];
    struct fid_av *addresses = NULL;
    if (!*name) snprintf(name, sizeof name, "job/%d", getpid());
    RETURNS(wanted, fi_av_open(end->domain, &(struct fi_av_attr){.name = name, .flags = flags}, &addresses, NULL));
    return addresses;
}

static void enable_on_named(struct end *end, uint64_t flags) {
    end->addresses = open_named(end, flags, 0);
    end->queue = open_queue(end, FI_CQ_FORMAT_TAGGED);
    OK(fi_endpoint(end->domain, end->info, &end->endpoint, NULL));
    OK(fi_ep_bind(end->endpoint, &end->queue->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_ep_bind(end->endpoint, &end->addresses->fid, 0));
    OK(fi_enable(end->endpoint));
}

TEST(a_named_vector_shows_every_change_to_all_who_have_it_open) {
    open_domain(&a, info_for(hints_for(FI_EP_RDM)));
    open_domain(&b, a.info);
    open_named(&a, FI_READ, -FI_ENOENT);
    enable_on_named(&b, 0);
    enable_on_named(&a, FI_READ);
    RETURNS(0, tell(&b, b.endpoint));
    RETURNS(FI_ADDR_NOTAVAIL, pass_byte(0));
    RETURNS(1, tell(&b, a.endpoint));
    RETURNS(1, pass_byte(0));
    RETURNS(-FI_EACCES, fi_av_remove(a.addresses, &(fi_addr_t){0}, 1, 0));

    OK(fi_av_remove(b.addresses, (fi_addr_t[]){0, 1}, 2, 0));
    RETURNS(-FI_EINVAL, fi_inject(a.endpoint, "x", 1, 0));
    RETURNS(0, tell(&b, a.endpoint));
    RETURNS(1, tell(&b, b.endpoint));
    RETURNS(0, pass_byte(1));
}

TEST(a_named_vector_ends_with_its_last_user) {
    char name[FI_NAME_MAX];
    int status;
    open_domain(&a, info_for(hints_for(FI_EP_RDM)));
    OK(fi_close(&open_named(&a, 0, 0)->fid));
    open_named(&a, FI_READ, -FI_ENOENT);
    if (fork() == 0) {
        open_domain(&b, a.info);
        enable_on_named(&b, 0);
        _exit(tell(&b, b.endpoint));
    }
    EXPECT(wait(&status) > 0 && status == 0);
    open_named(&a, FI_READ, -FI_ENOENT);
    struct fid_av *fresh = open_named(&a, 0, 0);
    RETURNS(-FI_EINVAL, fi_av_lookup(fresh, 0, name, &(size_t){sizeof name}));
    OK(fi_close(&fresh->fid));
}
