// Version 1 of the ABI, on a 64-bit target. Programs that are already built rely on every line, so
// lines are only ever added. This compiles only while the header agrees, and `exports` checks that
// the libraries define exactly the functions that are declared here.
#include <cambric.h>

#define VALUE(name, value) _Static_assert(name == value, #name " has changed")
#define FIXED(type, size) _Static_assert(sizeof(type) == size, #type " has changed size")
#define GROWS(type, size) _Static_assert(sizeof(type) >= size, #type " has shrunk")
#define FIELD(type, offset, name, pointer) \
    _Static_assert(offsetof(type, name) == offset && _Generic(&((type *)0)->name, pointer: 1, default: 0), \
                   #type "." #name " has moved or changed type")

VALUE(CAMBRIC_ABI_VERSION / 1000, 1);
VALUE(CAMBRIC_ADDRESS_SIZE, 256);
VALUE(CAMBRIC_SMALL_BLOCK_SIZE, 65536);
VALUE(CAMBRIC_OFFLOAD_CHECKSUMS, 1);
VALUE(CAMBRIC_NO_ARP_ANSWERS, 2);
VALUE(CAMBRIC_FRAME_VERIFIED, 1);
VALUE(CAMBRIC_FRAME_FOREIGN, 2);
VALUE(CAMBRIC_FRAME_PARTIAL, 4);
VALUE(CAMBRIC_WITH_DATA, 1);
VALUE(CAMBRIC_MORE, 2);
VALUE(CAMBRIC_FENCE, 4);
VALUE(CAMBRIC_QUIET, 8);
VALUE(CAMBRIC_DELIVERED, 16);
VALUE(CAMBRIC_READABLE, 1);
VALUE(CAMBRIC_WRITABLE, 2);
VALUE(CAMBRIC_OK, 0);
VALUE(CAMBRIC_NOT_YET, 1);
VALUE(CAMBRIC_BUSY, -1);
VALUE(CAMBRIC_LIMIT_REACHED, -2);
VALUE(CAMBRIC_INVALID, -3);
VALUE(CAMBRIC_UNSUPPORTED, -4);
VALUE(CAMBRIC_STALE, -5);
VALUE(CAMBRIC_IN_USE, -6);
VALUE(CAMBRIC_NO_MEMORY, -7);
VALUE(CAMBRIC_PEER_FAILED, -8);
VALUE(CAMBRIC_ACCESS_REFUSED, -9);
VALUE(CAMBRIC_TRUNCATED, -10);
VALUE(CAMBRIC_CANCELLED, -11);
VALUE(CAMBRIC_ABANDONED, -12);
VALUE(CAMBRIC_TIMED_OUT, -13);
VALUE(CAMBRIC_DEVICE_FAILED, -14);
VALUE(CAMBRIC_INTERNAL, -15);
VALUE(CAMBRIC_KIND_SEND, 1);
VALUE(CAMBRIC_KIND_RECEIVE, 2);
VALUE(CAMBRIC_KIND_WRITE, 3);
VALUE(CAMBRIC_KIND_READ, 4);
VALUE(CAMBRIC_KIND_ATOMIC, 5);
VALUE(CAMBRIC_KIND_IMMEDIATE, 6);
VALUE(CAMBRIC_EVENT_PEER_DOWN, 1);
VALUE(CAMBRIC_EVENT_PEER_RESTARTED, 2);
VALUE(CAMBRIC_EVENT_PEER_STALLED, 3);
VALUE(CAMBRIC_MIN, 0);
VALUE(CAMBRIC_MAX, 1);
VALUE(CAMBRIC_SUM, 2);
VALUE(CAMBRIC_PRODUCT, 3);
VALUE(CAMBRIC_LOGICAL_OR, 4);
VALUE(CAMBRIC_LOGICAL_AND, 5);
VALUE(CAMBRIC_BIT_OR, 6);
VALUE(CAMBRIC_BIT_AND, 7);
VALUE(CAMBRIC_LOGICAL_XOR, 8);
VALUE(CAMBRIC_BIT_XOR, 9);
VALUE(CAMBRIC_LOAD, 10);
VALUE(CAMBRIC_STORE, 11);
VALUE(CAMBRIC_SWAP_IF_EQUAL, 12);
VALUE(CAMBRIC_SWAP_IF_NOT_EQUAL, 13);
VALUE(CAMBRIC_SWAP_IF_LESS_OR_EQUAL, 14);
VALUE(CAMBRIC_SWAP_IF_LESS, 15);
VALUE(CAMBRIC_SWAP_IF_GREATER_OR_EQUAL, 16);
VALUE(CAMBRIC_SWAP_IF_GREATER, 17);
VALUE(CAMBRIC_SWAP_MASKED, 18);
VALUE(CAMBRIC_I8, 0);
VALUE(CAMBRIC_U8, 1);
VALUE(CAMBRIC_I16, 2);
VALUE(CAMBRIC_U16, 3);
VALUE(CAMBRIC_I32, 4);
VALUE(CAMBRIC_U32, 5);
VALUE(CAMBRIC_I64, 6);
VALUE(CAMBRIC_U64, 7);
VALUE(CAMBRIC_F32, 8);
VALUE(CAMBRIC_F64, 9);
VALUE(CAMBRIC_PROFILE_SMALL, 0);
VALUE(CAMBRIC_PROFILE_LARGE, 1);

FIXED(cambric_domain, 8);
FIELD(cambric_domain, 0, bits, uint64_t *);

FIXED(cambric_peer, 8);
FIELD(cambric_peer, 0, bits, uint64_t *);

FIXED(cambric_remote_region, 48);
FIELD(cambric_remote_region, 0, bytes, uint8_t (*)[48]);

GROWS(cambric_atomic_request, 40);
FIELD(cambric_atomic_request, 0, size, uint32_t *);
FIELD(cambric_atomic_request, 4, op, uint32_t *);
FIELD(cambric_atomic_request, 8, datatype, uint32_t *);
FIELD(cambric_atomic_request, 12, count, uint32_t *);
FIELD(cambric_atomic_request, 16, operands, const void **);
FIELD(cambric_atomic_request, 24, compares, const void **);
FIELD(cambric_atomic_request, 32, results, void **);

GROWS(cambric_options, 32);
FIELD(cambric_options, 0, size, uint32_t *);
FIELD(cambric_options, 4, flags, uint32_t *);
FIELD(cambric_options, 8, context, uint64_t *);
FIELD(cambric_options, 16, data, uint64_t *);
FIELD(cambric_options, 24, timeout_ns, uint64_t *);

FIXED(cambric_operation, 8);
FIELD(cambric_operation, 0, bits, uint64_t *);

GROWS(cambric_error, 256);
FIELD(cambric_error, 0, size, uint32_t *);
FIELD(cambric_error, 4, status, cambric_status *);
FIELD(cambric_error, 8, bytes, uint64_t *);
FIELD(cambric_error, 16, text, char (*)[240]);

GROWS(cambric_frames_config, 72);
FIELD(cambric_frames_config, 0, size, uint32_t *);
FIELD(cambric_frames_config, 4, profile, uint32_t *);
FIELD(cambric_frames_config, 8, flags, uint32_t *);
FIELD(cambric_frames_config, 12, receive_depth, uint32_t *);
FIELD(cambric_frames_config, 16, seed, uint8_t (*)[16]);
FIELD(cambric_frames_config, 32, mac, uint8_t (*)[6]);
FIELD(cambric_frames_config, 38, port, uint16_t *);
FIELD(cambric_frames_config, 40, ip, uint8_t (*)[4]);
FIELD(cambric_frames_config, 44, gateway, uint8_t (*)[4]);
FIELD(cambric_frames_config, 48, prefix_len, uint16_t *);
FIELD(cambric_frames_config, 50, mtu, uint16_t *);
FIELD(cambric_frames_config, 52, peers, uint32_t *);
FIELD(cambric_frames_config, 56, sends, uint32_t *);
FIELD(cambric_frames_config, 60, receives, uint32_t *);
FIELD(cambric_frames_config, 64, secret, const char **);

FIXED(cambric_frame, 24);
FIELD(cambric_frame, 0, bytes, const uint8_t **);
FIELD(cambric_frame, 8, handle, void **);
FIELD(cambric_frame, 16, len, uint32_t *);
FIELD(cambric_frame, 20, flags, uint32_t *);

GROWS(cambric_driver, 64);
FIELD(cambric_driver, 0, size, uint32_t *);
FIELD(cambric_driver, 8, context, void **);
FIELD(cambric_driver, 16, now, uint64_t (**)(void *));
FIELD(cambric_driver, 24, reserve, uint8_t *(**)(void *, uint32_t, uint32_t));
FIELD(cambric_driver, 32, flush, void (**)(void *));
FIELD(cambric_driver, 40, receive, uint32_t (**)(void *, cambric_frame *, uint32_t));
FIELD(cambric_driver, 48, release, void (**)(void *, const cambric_frame *, uint32_t));
FIELD(cambric_driver, 56, fatal, void (**)(const char *));

GROWS(cambric_completion, 56);
FIELD(cambric_completion, 0, size, uint32_t *);
FIELD(cambric_completion, 4, status, cambric_status *);
FIELD(cambric_completion, 8, kind, cambric_kind *);
FIELD(cambric_completion, 12, flags, uint32_t *);
FIELD(cambric_completion, 16, context, uint64_t *);
FIELD(cambric_completion, 24, peer, cambric_peer *);
FIELD(cambric_completion, 32, len, uint64_t *);
FIELD(cambric_completion, 40, tag, uint64_t *);
FIELD(cambric_completion, 48, data, uint64_t *);

GROWS(cambric_event, 16);
FIELD(cambric_event, 0, size, uint32_t *);
FIELD(cambric_event, 4, kind, cambric_event_kind *);
FIELD(cambric_event, 8, peer, cambric_peer *);

FIXED(cambric_region, 8);
FIELD(cambric_region, 0, bits, uint64_t *);

cambric_status cambric_atomic(cambric_domain, cambric_peer, const cambric_remote_region *, uint64_t,
    const cambric_atomic_request *, const cambric_options *, cambric_operation *);
cambric_status cambric_address(cambric_domain, cambric_peer, char *, size_t);
cambric_status cambric_insert_peer(cambric_domain, const char *, cambric_peer *);
cambric_status cambric_remove_peer(cambric_domain, cambric_peer);
cambric_status cambric_poll(cambric_domain);
cambric_status cambric_prepare_wait(cambric_domain, uint64_t *);
cambric_status cambric_drain(cambric_domain);
cambric_status cambric_close(cambric_domain);
cambric_status cambric_last_error(cambric_domain, cambric_error *);
cambric_status cambric_block_size(const cambric_frames_config *, size_t *);
cambric_status cambric_open_frames(const cambric_frames_config *, const cambric_driver *, void *,
    size_t, cambric_domain *, cambric_error *);
cambric_status cambric_set_neighbour(cambric_domain, const uint8_t *, const uint8_t *);
cambric_status cambric_open(const char *const *, cambric_domain *, cambric_error *);
cambric_status cambric_wait(cambric_domain, uint64_t);
cambric_status cambric_wait_descriptor(cambric_domain, int *);
cambric_status cambric_send(cambric_domain, cambric_peer, uint64_t, const void *, size_t,
    const cambric_options *, cambric_operation *);
cambric_status cambric_inject(cambric_domain, cambric_peer, uint64_t, const void *, size_t,
    const cambric_options *);
cambric_status cambric_receive(cambric_domain, cambric_peer, uint64_t, uint64_t, void *, size_t,
    const cambric_options *, cambric_operation *);
cambric_status cambric_cancel(cambric_domain, cambric_operation);
cambric_status cambric_next_completion(cambric_domain, cambric_completion *);
cambric_status cambric_next_event(cambric_domain, cambric_event *);
cambric_status cambric_register(cambric_domain, void *, size_t, uint32_t, cambric_region *,
    cambric_remote_region *);
cambric_status cambric_revoke(cambric_domain, cambric_region);
cambric_status cambric_write(cambric_domain, cambric_peer, const cambric_remote_region *, uint64_t,
    const void *, size_t, const cambric_options *, cambric_operation *);
cambric_status cambric_read(cambric_domain, cambric_peer, const cambric_remote_region *, uint64_t,
    void *, size_t, const cambric_options *, cambric_operation *);
const char *cambric_status_text(int32_t);
uint32_t cambric_abi_version(void);

// Since 1.1.
FIELD(cambric_driver, 64, gather, uint8_t *(**)(void *, uint32_t, uint32_t, const uint8_t *, uint32_t));
FIELD(cambric_driver, 72, gathering, uint32_t (**)(void *));
FIELD(cambric_driver, 80, reserve_segmented, uint8_t *(**)(void *, uint32_t, uint32_t));
FIELD(cambric_driver, 88, max_segmented, size_t *);
VALUE(CAMBRIC_TALLY_IMMEDIATES, 1);
VALUE(CAMBRIC_FAIL_FAST, 2);
VALUE(CAMBRIC_KEEP_RECEIVES, 4);
VALUE(CAMBRIC_TRANSMITTED, 32);
VALUE(CAMBRIC_FAULT_NONE, 0);
VALUE(CAMBRIC_FAULT_UNREACHABLE, 1);
VALUE(CAMBRIC_FAULT_DEAD, 2);
VALUE(CAMBRIC_FAULT_SILENT, 3);
VALUE(CAMBRIC_FAULT_RESTARTED, 4);
VALUE(CAMBRIC_FAULT_RESET, 5);
VALUE(CAMBRIC_FAULT_CLOSED, 6);
VALUE(CAMBRIC_FAULT_REMOVED, 7);
VALUE(CAMBRIC_FAULT_FULL, 8);
VALUE(CAMBRIC_FAULT_NOT_READY, 9);
VALUE(CAMBRIC_FAULT_REJECTED, 10);
VALUE(CAMBRIC_FAULT_WRONG_KEY, 11);
VALUE(CAMBRIC_FAULT_WRONG_VERSION, 12);
VALUE(CAMBRIC_FAULT_MISBEHAVED, 13);
VALUE(CAMBRIC_FAULT_LOST, 14);
VALUE(CAMBRIC_FAULT_UNINVITED, 15);
VALUE(CAMBRIC_FAULT_NO_REGION, 64);
VALUE(CAMBRIC_FAULT_RANGE, 65);
VALUE(CAMBRIC_FAULT_RIGHTS, 66);
VALUE(CAMBRIC_FAULT_ALIGNMENT, 67);
VALUE(CAMBRIC_FAULT_NO_CREDIT, 128);
VALUE(CAMBRIC_FAULT_UNEXPECTED_FULL, 129);
VALUE(CAMBRIC_KIND_AWAITED, 7);
VALUE(CAMBRIC_KIND_ROOM_RELEASED, 8);
VALUE(CAMBRIC_KIND_TALLY, 9);
VALUE(CAMBRIC_AWAITS_OTHER, 0);
VALUE(CAMBRIC_AWAITS_THRESHOLD, 1);
VALUE(CAMBRIC_AWAITS_POLL, 2);
VALUE(CAMBRIC_AWAITS_MESSAGE, 3);
VALUE(CAMBRIC_AWAITS_IMMEDIATES, 4);
VALUE(CAMBRIC_AWAITS_FENCE, 5);
VALUE(CAMBRIC_AWAITS_HANDSHAKE, 6);
VALUE(CAMBRIC_AWAITS_CREDIT, 7);
VALUE(CAMBRIC_AWAITS_ACCESSES, 8);
VALUE(CAMBRIC_AWAITS_ROOM, 9);
VALUE(CAMBRIC_AWAITS_RECEIVE, 10);
VALUE(CAMBRIC_AWAITS_ANSWER, 11);
VALUE(CAMBRIC_AWAITS_BYTES, 12);
VALUE(CAMBRIC_AWAITS_DEVICE, 13);
VALUE(CAMBRIC_COUNT_SENDS, 1);
VALUE(CAMBRIC_COUNT_RECEIVES, 2);
VALUE(CAMBRIC_COUNT_WRITES, 4);
VALUE(CAMBRIC_COUNT_READS, 8);
VALUE(CAMBRIC_P2P_PREFERRED, 0);
VALUE(CAMBRIC_P2P_REQUIRED, 1);
VALUE(CAMBRIC_P2P_DISABLED, 2);

FIXED(cambric_counter, 8);
FIELD(cambric_counter, 0, bits, uint64_t *);

FIXED(cambric_memory_kind, 8);
FIELD(cambric_memory_kind, 0, bits, uint64_t *);

GROWS(cambric_options, 56);
FIELD(cambric_options, 32, after, cambric_counter *);
FIELD(cambric_options, 40, threshold, uint64_t *);
FIELD(cambric_options, 48, memory, cambric_memory_kind *);

GROWS(cambric_message, 40);
FIELD(cambric_message, 0, size, uint32_t *);
FIELD(cambric_message, 4, flags, uint32_t *);
FIELD(cambric_message, 8, peer, cambric_peer *);
FIELD(cambric_message, 16, len, uint64_t *);
FIELD(cambric_message, 24, tag, uint64_t *);
FIELD(cambric_message, 32, data, uint64_t *);

FIXED(cambric_claim, 8);
FIELD(cambric_claim, 0, bits, uint64_t *);

FIXED(cambric_count, 16);
FIELD(cambric_count, 0, successes, uint64_t *);
FIELD(cambric_count, 8, errors, uint64_t *);

GROWS(cambric_error, 264);
FIELD(cambric_error, 256, fault, cambric_fault *);
FIELD(cambric_error, 260, code, int32_t *);

GROWS(cambric_limits, 96);
FIELD(cambric_limits, 0, size, uint32_t *);
FIELD(cambric_limits, 4, addresses, uint32_t *);
FIELD(cambric_limits, 8, peers, uint32_t *);
FIELD(cambric_limits, 12, sends, uint32_t *);
FIELD(cambric_limits, 16, receives, uint32_t *);
FIELD(cambric_limits, 20, pieces, uint32_t *);
FIELD(cambric_limits, 24, responses, uint32_t *);
FIELD(cambric_limits, 28, accesses_per_peer, uint32_t *);
FIELD(cambric_limits, 32, unexpected_messages, uint32_t *);
FIELD(cambric_limits, 36, eager_bytes, uint32_t *);
FIELD(cambric_limits, 40, inject_bytes, uint32_t *);
FIELD(cambric_limits, 44, injects, uint32_t *);
FIELD(cambric_limits, 48, regions, uint32_t *);
FIELD(cambric_limits, 52, counters, uint32_t *);
FIELD(cambric_limits, 56, events, uint32_t *);
FIELD(cambric_limits, 60, cached_registrations, uint32_t *);
FIELD(cambric_limits, 64, cached_bytes, size_t *);
FIELD(cambric_limits, 72, unexpected_bytes, size_t *);
FIELD(cambric_limits, 80, scratch_bytes, size_t *);
FIELD(cambric_limits, 88, bounce_bytes, size_t *);

GROWS(cambric_frames_config, 80);
FIELD(cambric_frames_config, 72, limits, const cambric_limits **);

GROWS(cambric_memory_hooks, 40);
FIELD(cambric_memory_hooks, 0, size, uint32_t *);
FIELD(cambric_memory_hooks, 8, context, void **);
FIELD(cambric_memory_hooks, 16, copy_to_host, int (**)(void *, void *, const void *, size_t));
FIELD(cambric_memory_hooks, 24, copy_from_host, int (**)(void *, void *, const void *, size_t));
FIELD(cambric_memory_hooks, 32, dmabuf, int (**)(void *, const void *, size_t, uint64_t *));

GROWS(cambric_pages, 32);
FIELD(cambric_pages, 0, size, uint32_t *);
FIELD(cambric_pages, 4, count, uint32_t *);
FIELD(cambric_pages, 8, page_size, size_t *);
FIELD(cambric_pages, 16, from, const uint32_t **);
FIELD(cambric_pages, 24, to, const uint32_t **);

GROWS(cambric_pending, 256);
FIELD(cambric_pending, 0, size, uint32_t *);
FIELD(cambric_pending, 4, kind, cambric_kind *);
FIELD(cambric_pending, 8, awaits, cambric_awaited *);
FIELD(cambric_pending, 12, reserved, uint32_t *);
FIELD(cambric_pending, 16, amount, uint64_t *);
FIELD(cambric_pending, 24, operation, cambric_operation *);
FIELD(cambric_pending, 32, context, uint64_t *);
FIELD(cambric_pending, 40, peer, cambric_peer *);
FIELD(cambric_pending, 48, tag, uint64_t *);
FIELD(cambric_pending, 56, text, char (*)[200]);

GROWS(cambric_policy, 40);
FIELD(cambric_policy, 0, size, uint32_t *);
FIELD(cambric_policy, 4, flags, uint32_t *);
FIELD(cambric_policy, 8, peer_to_peer, uint32_t *);
FIELD(cambric_policy, 12, reserved, uint32_t *);
FIELD(cambric_policy, 16, silence_timeout_ns, uint64_t *);
FIELD(cambric_policy, 24, connect_timeout_ns, uint64_t *);
FIELD(cambric_policy, 32, retry_after_ns, uint64_t *);

GROWS(cambric_completion, 80);
FIELD(cambric_completion, 56, operation, cambric_operation *);
FIELD(cambric_completion, 64, offset, uint64_t *);
FIELD(cambric_completion, 72, fault, cambric_fault *);
FIELD(cambric_completion, 76, reserved, uint32_t *);

GROWS(cambric_event, 24);
FIELD(cambric_event, 16, status, cambric_status *);
FIELD(cambric_event, 20, fault, cambric_fault *);

GROWS(cambric_region_options, 24);
FIELD(cambric_region_options, 0, size, uint32_t *);
FIELD(cambric_region_options, 4, rights, uint32_t *);
FIELD(cambric_region_options, 8, counter, cambric_counter *);
FIELD(cambric_region_options, 16, memory, cambric_memory_kind *);

FIXED(cambric_usage, 12);
FIELD(cambric_usage, 0, in_use, uint32_t *);
FIELD(cambric_usage, 4, high_water, uint32_t *);
FIELD(cambric_usage, 8, limit, uint32_t *);

GROWS(cambric_stats, 208);
FIELD(cambric_stats, 0, size, uint32_t *);
FIELD(cambric_stats, 4, peers, cambric_usage *);
FIELD(cambric_stats, 16, sends, cambric_usage *);
FIELD(cambric_stats, 28, receives, cambric_usage *);
FIELD(cambric_stats, 40, pieces, cambric_usage *);
FIELD(cambric_stats, 52, responses, cambric_usage *);
FIELD(cambric_stats, 64, injects, cambric_usage *);
FIELD(cambric_stats, 76, unexpected_messages, cambric_usage *);
FIELD(cambric_stats, 88, packets_sent, uint64_t *);
FIELD(cambric_stats, 96, packets_received, uint64_t *);
FIELD(cambric_stats, 104, bytes_sent, uint64_t *);
FIELD(cambric_stats, 112, bytes_received, uint64_t *);
FIELD(cambric_stats, 120, retransmits, uint64_t *);
FIELD(cambric_stats, 128, not_ready, uint64_t *);
FIELD(cambric_stats, 136, dropped, uint64_t *);
FIELD(cambric_stats, 144, strangers, uint64_t *);
FIELD(cambric_stats, 152, stalls, uint64_t *);
FIELD(cambric_stats, 160, peer_errors, uint64_t *);
FIELD(cambric_stats, 168, access_errors, uint64_t *);
FIELD(cambric_stats, 176, truncated, uint64_t *);
FIELD(cambric_stats, 184, cancelled, uint64_t *);
FIELD(cambric_stats, 192, timed_out, uint64_t *);
FIELD(cambric_stats, 200, other_errors, uint64_t *);

cambric_status cambric_peek(cambric_domain, cambric_peer, uint64_t, uint64_t, cambric_message *);
cambric_status cambric_claim_message(cambric_domain, cambric_peer, uint64_t, uint64_t,
    cambric_message *, cambric_claim *);
cambric_status cambric_await_message(cambric_domain, cambric_peer, uint64_t, uint64_t,
    const cambric_options *, cambric_operation *);
cambric_status cambric_receive_claimed(cambric_domain, cambric_claim, void *, size_t,
    const cambric_options *, cambric_operation *);
cambric_status cambric_discard(cambric_domain, cambric_claim);
cambric_status cambric_open_counter(cambric_domain, cambric_counter *);
cambric_status cambric_count_operations(cambric_domain, cambric_counter, uint32_t);
cambric_status cambric_close_counter(cambric_domain, cambric_counter);
cambric_status cambric_read_counter(cambric_domain, cambric_counter, cambric_count *);
cambric_status cambric_set_counter(cambric_domain, cambric_counter, cambric_count);
cambric_status cambric_add_to_counter(cambric_domain, cambric_counter, cambric_count);
cambric_status cambric_drain_within(cambric_domain, uint64_t);
cambric_status cambric_open_with_limits(const char *const *, const cambric_limits *, cambric_domain *,
    cambric_error *);
cambric_status cambric_wait_counter(cambric_domain, cambric_counter, uint64_t, uint64_t);
cambric_status cambric_get_limits(cambric_domain, cambric_limits *);
cambric_status cambric_define_memory(const cambric_memory_hooks *, cambric_memory_kind *,
    cambric_error *);
cambric_status cambric_receive_many(cambric_domain, cambric_peer, uint64_t, uint64_t, void *, size_t,
    size_t, const cambric_options *, cambric_operation *);
cambric_status cambric_write_pages(cambric_domain, cambric_peer, const cambric_remote_region *,
    uint64_t, const cambric_pages *, const void *, size_t, const cambric_options *,
    cambric_operation *);
cambric_status cambric_expect_immediates(cambric_domain, cambric_peer, uint32_t, uint32_t,
    const cambric_options *, cambric_operation *);
cambric_status cambric_reach(cambric_domain, cambric_peer);
cambric_status cambric_watch(cambric_domain, cambric_peer, uint32_t);
cambric_status cambric_list_pending(cambric_domain, cambric_pending *, size_t, size_t *);
cambric_status cambric_get_policy(cambric_domain, cambric_policy *);
cambric_status cambric_set_policy(cambric_domain, const cambric_policy *);
cambric_status cambric_register_with(cambric_domain, void *, size_t, const cambric_region_options *,
    cambric_region *, cambric_remote_region *);
cambric_status cambric_open_window(cambric_domain, cambric_region, size_t, size_t,
    const cambric_region_options *, cambric_region *, cambric_remote_region *);
cambric_status cambric_get_stats(cambric_domain, cambric_stats *);
cambric_status cambric_next_completions(cambric_domain, cambric_completion *, size_t, size_t *);

GROWS(cambric_drops, 56);
FIELD(cambric_drops, 0, size, uint32_t *);
FIELD(cambric_drops, 8, bad_checksum, uint64_t *);
FIELD(cambric_drops, 16, truncated, uint64_t *);
FIELD(cambric_drops, 24, not_ours, uint64_t *);
FIELD(cambric_drops, 32, no_neighbour, uint64_t *);
FIELD(cambric_drops, 40, too_long, uint64_t *);
FIELD(cambric_drops, 48, no_room, uint64_t *);
cambric_status cambric_get_drops(cambric_domain, cambric_drops *);
