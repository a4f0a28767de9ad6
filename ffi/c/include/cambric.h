/* The C API of Cambric. `make c-header` generates this file from ffi/c/src.
 *
 * - Every call returns a status, and a negative one is an error: see cambric_last_error.
 * - A structure that starts with `size` may grow. Zero it and set `size` to its sizeof, as
 *   CAMBRIC_INIT does. Zero is the default of every optional field.
 * - A pointer may be null only where that is said, or where its length is 0.
 * - A buffer belongs to the library from its post until its completion is taken, or the domain is
 *   closed. After a quiet post, it is free once a later fenced post to that peer has completed.
 * - One thread at a time may use a domain. */

#ifndef CAMBRIC_H
#define CAMBRIC_H

#include <stddef.h>
#include <stdint.h>

#define CAMBRIC_INIT(type) {.size = sizeof(type)}

// For a counter: sends and injects.
#define CAMBRIC_COUNT_SENDS 1

// For a counter: receives.
#define CAMBRIC_COUNT_RECEIVES 2

// For a counter: writes, and atomics that fetch nothing.
#define CAMBRIC_COUNT_WRITES 4

// For a counter: reads, and atomics that fetch.
#define CAMBRIC_COUNT_READS 8

// A block of this size is enough for the small profile with no limit raised, on any target.
#define CAMBRIC_SMALL_BLOCK_SIZE 65536

// In a configuration: the card finishes UDP checksums, so frames may be `CAMBRIC_FRAME_PARTIAL`.
#define CAMBRIC_OFFLOAD_CHECKSUMS 1

// In a configuration: something else answers ARP requests for this IP address.
#define CAMBRIC_NO_ARP_ANSWERS 2

// In a configuration: peers need neither the domain's full address nor a job's secret.
#define CAMBRIC_ADMIT_ANYONE 4

// In a received frame: the card has verified its UDP checksum.
#define CAMBRIC_FRAME_VERIFIED 1

// In a released frame: it is for the application, as it is ARP or another port's or protocol's.
#define CAMBRIC_FRAME_FOREIGN 2

// In a frame to send: it is UDP from byte 34 on, and bytes 40 and 41 hold the sum of the
// pseudo-header, which the card must finish.
#define CAMBRIC_FRAME_PARTIAL 4

// Room for the text of any address, with its closing zero.
#define CAMBRIC_ADDRESS_SIZE 256

// In a policy: peers' immediates of up to 32 bits are counted for `cambric_expect_immediates`,
// and not completed one by one.
#define CAMBRIC_TALLY_IMMEDIATES 1

// In a policy: a dial fails at once if nothing listens, and does not wait for a late starter.
#define CAMBRIC_FAIL_FAST 2

// In a policy: a receive from one peer stays posted when that peer fails.
#define CAMBRIC_KEEP_RECEIVES 4

// In options: send `data`. In a completion: `data` is set.
#define CAMBRIC_WITH_DATA 1

// In options: another post follows, so they may be batched. The next poll flushes.
#define CAMBRIC_MORE 2

// In options: wait until earlier operations to the peer have finished.
#define CAMBRIC_FENCE 4

// In options: success brings no completion.
#define CAMBRIC_QUIET 8

// In options: a send completes only once it is in the buffer of a matching receive.
#define CAMBRIC_DELIVERED 16

// In options: a send completes only once the peer's domain has it, so that it arrives whatever
// happens here. With neither of these, it completes once its buffer is free.
#define CAMBRIC_TRANSMITTED 32

// Peers may read the region.
#define CAMBRIC_READABLE 1

// Peers may write it. An atomic that fetches and changes needs both rights.
#define CAMBRIC_WRITABLE 2

// The ABI's major version times 1,000, plus its minor version. A minor version only adds. The
// major version is also the number in `libcambric.so.1`.
#define CAMBRIC_ABI_VERSION 1001

// How a call or an operation ended. Later versions may add negative codes.
enum cambric_status
#ifdef __cplusplus
  : int32_t
#endif // __cplusplus
 {
    // It worked.
    CAMBRIC_OK = 0,
    // Not an error: what was asked for is not there yet.
    CAMBRIC_NOT_YET = 1,
    // A resource is used up for now. Poll, take completions and try again.
    CAMBRIC_BUSY = -1,
    // A limit was reached, and waiting will not help.
    CAMBRIC_LIMIT_REACHED = -2,
    // An argument is wrong or null.
    CAMBRIC_INVALID = -3,
    // The feature is not offered.
    CAMBRIC_UNSUPPORTED = -4,
    // A handle names something that does not exist.
    CAMBRIC_STALE = -5,
    // Something still uses the object.
    CAMBRIC_IN_USE = -6,
    // There is too little memory.
    CAMBRIC_NO_MEMORY = -7,
    // The peer is gone or will not talk to us.
    CAMBRIC_PEER_FAILED = -8,
    // The target refused a remote access.
    CAMBRIC_ACCESS_REFUSED = -9,
    // The message was longer than the buffer, which holds its start.
    CAMBRIC_TRUNCATED = -10,
    // The operation was cancelled, or fenced behind one that failed.
    CAMBRIC_CANCELLED = -11,
    // The peer gave up its half of the operation.
    CAMBRIC_ABANDONED = -12,
    // The time ran out.
    CAMBRIC_TIMED_OUT = -13,
    // The device or the operating system failed.
    CAMBRIC_DEVICE_FAILED = -14,
    // The library has a bug. The domain can only be closed.
    CAMBRIC_INTERNAL = -15,
};
#ifndef __cplusplus
typedef int32_t cambric_status;
#endif // __cplusplus

// Why a peer failed, an access was refused or messages are held up. Later versions may add codes.
enum cambric_fault
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    // The status says all that there is a code for.
    CAMBRIC_FAULT_NONE = 0,
    // Nothing listens at the peer's address, or no path leads there.
    CAMBRIC_FAULT_UNREACHABLE,
    // Its kernel or device says that it is gone.
    CAMBRIC_FAULT_DEAD,
    // It did not answer within the silence timeout.
    CAMBRIC_FAULT_SILENT,
    // Another process answers at its address.
    CAMBRIC_FAULT_RESTARTED,
    // It is alive, but has dropped what it knew of us.
    CAMBRIC_FAULT_RESET,
    // It closed.
    CAMBRIC_FAULT_CLOSED,
    // It was removed here.
    CAMBRIC_FAULT_REMOVED,
    // It has no room for another peer.
    CAMBRIC_FAULT_FULL,
    // It had no receive buffer, and retries are turned off.
    CAMBRIC_FAULT_NOT_READY,
    // It turned us away.
    CAMBRIC_FAULT_REJECTED,
    // It has another job key, or belongs to another user.
    CAMBRIC_FAULT_WRONG_KEY,
    // It shares no protocol version with us.
    CAMBRIC_FAULT_WRONG_VERSION,
    // It broke the protocol.
    CAMBRIC_FAULT_MISBEHAVED,
    // Contact broke, and messages that were reported sent may be lost.
    CAMBRIC_FAULT_LOST,
    // It admits only those who have its full address or the job's key.
    CAMBRIC_FAULT_UNINVITED,
    // No region has the access's key: it is wrong, revoked or from before a restart.
    CAMBRIC_FAULT_NO_REGION = 64,
    // Its range is not inside the region.
    CAMBRIC_FAULT_RANGE,
    // The region does not allow it.
    CAMBRIC_FAULT_RIGHTS,
    // An atomic's target is not aligned to its type.
    CAMBRIC_FAULT_ALIGNMENT,
    // Sends are stalled here, because the peer is not receiving them.
    CAMBRIC_FAULT_NO_CREDIT = 128,
    // The peer is stalled, because too many messages await a receive here.
    CAMBRIC_FAULT_UNEXPECTED_FULL,
};
#ifndef __cplusplus
typedef uint32_t cambric_fault;
#endif // __cplusplus

// What finished. Later versions may add kinds, for calls that they add.
enum cambric_kind
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    // A send.
    CAMBRIC_KIND_SEND = 1,
    // A receive, or one message of `cambric_receive_many`.
    CAMBRIC_KIND_RECEIVE,
    // A write to a peer.
    CAMBRIC_KIND_WRITE,
    // A read from a peer.
    CAMBRIC_KIND_READ,
    // An atomic.
    CAMBRIC_KIND_ATOMIC,
    // A peer's write that carried data. It has no context.
    CAMBRIC_KIND_IMMEDIATE,
    // The message of `cambric_await_message` has come, and is still to be received.
    CAMBRIC_KIND_AWAITED,
    // The room of `cambric_receive_many` is the caller's again.
    CAMBRIC_KIND_ROOM_RELEASED,
    // The writes of `cambric_expect_immediates` have landed.
    CAMBRIC_KIND_TALLY,
};
#ifndef __cplusplus
typedef uint32_t cambric_kind;
#endif // __cplusplus

// What an operation waits for. Later versions may add more.
enum cambric_awaited
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    // Something that only the text names.
    CAMBRIC_AWAITS_OTHER = 0,
    // Its counter to reach `amount`.
    CAMBRIC_AWAITS_THRESHOLD,
    // The next poll.
    CAMBRIC_AWAITS_POLL,
    // A message that matches.
    CAMBRIC_AWAITS_MESSAGE,
    // `amount` more immediates.
    CAMBRIC_AWAITS_IMMEDIATES,
    // Earlier operations, because of a fence.
    CAMBRIC_AWAITS_FENCE,
    // The handshake with the peer.
    CAMBRIC_AWAITS_HANDSHAKE,
    // The peer to receive some of the messages that it holds.
    CAMBRIC_AWAITS_CREDIT,
    // The peer to finish earlier writes, reads or atomics.
    CAMBRIC_AWAITS_ACCESSES,
    // Room in the device, which there is once the peer polls.
    CAMBRIC_AWAITS_ROOM,
    // The peer to post a matching receive.
    CAMBRIC_AWAITS_RECEIVE,
    // The peer to poll and answer.
    CAMBRIC_AWAITS_ANSWER,
    // `amount` more bytes from the peer.
    CAMBRIC_AWAITS_BYTES,
    // The device to finish with the buffer.
    CAMBRIC_AWAITS_DEVICE,
};
#ifndef __cplusplus
typedef uint32_t cambric_awaited;
#endif // __cplusplus

// What happened to a peer. Later versions may add kinds.
enum cambric_event_kind
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    // It died, closed or became unreachable, and its operations have failed.
    CAMBRIC_EVENT_PEER_DOWN = 1,
    // It was inserted by a bare name, which a new process has taken, and its handle now names that.
    CAMBRIC_EVENT_PEER_RESTARTED,
    // Messages to or from it are held up until some are received.
    CAMBRIC_EVENT_PEER_STALLED,
};
#ifndef __cplusplus
typedef uint32_t cambric_event_kind;
#endif // __cplusplus

// What an atomic does to each value. A swap has the compare value on the left of its comparison.
enum cambric_atomic_op
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    CAMBRIC_MIN,
    CAMBRIC_MAX,
    CAMBRIC_SUM,
    CAMBRIC_PRODUCT,
    CAMBRIC_LOGICAL_OR,
    CAMBRIC_LOGICAL_AND,
    CAMBRIC_BIT_OR,
    CAMBRIC_BIT_AND,
    CAMBRIC_LOGICAL_XOR,
    CAMBRIC_BIT_XOR,
    CAMBRIC_LOAD,
    CAMBRIC_STORE,
    CAMBRIC_SWAP_IF_EQUAL,
    CAMBRIC_SWAP_IF_NOT_EQUAL,
    CAMBRIC_SWAP_IF_LESS_OR_EQUAL,
    CAMBRIC_SWAP_IF_LESS,
    CAMBRIC_SWAP_IF_GREATER_OR_EQUAL,
    CAMBRIC_SWAP_IF_GREATER,
    CAMBRIC_SWAP_MASKED,
};
#ifndef __cplusplus
typedef uint32_t cambric_atomic_op;
#endif // __cplusplus

// The type of an atomic's values.
enum cambric_datatype
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    CAMBRIC_I8,
    CAMBRIC_U8,
    CAMBRIC_I16,
    CAMBRIC_U16,
    CAMBRIC_I32,
    CAMBRIC_U32,
    CAMBRIC_I64,
    CAMBRIC_U64,
    CAMBRIC_F32,
    CAMBRIC_F64,
};
#ifndef __cplusplus
typedef uint32_t cambric_datatype;
#endif // __cplusplus

// Whether an RDMA card reaches a `cambric_memory_kind` by itself, through its dmabuf.
enum cambric_peer_to_peer
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    // Where it can. Elsewhere the copy hooks move the bytes.
    CAMBRIC_P2P_PREFERRED,
    // It must, or the operation fails. Bytes that have already come in packets are still copied.
    CAMBRIC_P2P_REQUIRED,
    // Never.
    CAMBRIC_P2P_DISABLED,
};
#ifndef __cplusplus
typedef uint32_t cambric_peer_to_peer;
#endif // __cplusplus

// The limits that a freestanding domain starts from.
enum cambric_profile
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    // For a microcontroller: 4 peers, and 4 operations each way.
    CAMBRIC_PROFILE_SMALL,
    // For one core of a server: 256 peers, and 1,024 operations each way.
    CAMBRIC_PROFILE_LARGE,
};
#ifndef __cplusplus
typedef uint32_t cambric_profile;
#endif // __cplusplus

// One endpoint, with its peers, its regions and its queues. Zero is never a valid handle.
typedef struct {
    // Opaque.
    uint64_t bits;
} cambric_domain;

// A peer of one domain. Zero is never a valid handle.
typedef struct {
    // Opaque. Two handles name the same peer if this is equal.
    uint64_t bits;
} cambric_peer;

// What a peer needs to reach a region. Send it as it is: it has a version, and no byte order.
typedef struct {
    // Opaque.
    uint8_t bytes[48];
} cambric_remote_region;

// An atomic operation on one or more values, each of which changes atomically.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // A `cambric_atomic_op`.
    uint32_t op;
    // A `cambric_datatype`.
    uint32_t datatype;
    // How many values there are: at most 1,024 bytes of them.
    uint32_t count;
    // The operands, which are copied. A load ignores their values.
    const void *operands;
    // For a swap the compare values, which are copied. Otherwise null.
    const void *compares;
    // Where the old values go, or null to fetch nothing. It is a posted buffer.
    void *results;
} cambric_atomic_request;

// A counter of one domain. Zero is never a valid handle.
typedef struct {
    // Opaque.
    uint64_t bits;
} cambric_counter;

// A kind of memory that the CPU cannot touch, such as a GPU's. Zero stands for the host's memory.
typedef struct {
    // Opaque.
    uint64_t bits;
} cambric_memory_kind;

// The options of one operation. Every post takes null for none, and null for its `operation` too.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // Any of `CAMBRIC_WITH_DATA`, `MORE`, `FENCE`, `QUIET`, `DELIVERED` and `TRANSMITTED`.
    uint32_t flags;
    // A number that the completion hands back.
    uint64_t context;
    // Immediate data, which the peer finds in its completion of a message or a write.
    uint64_t data;
    // After this long the operation ends with `CAMBRIC_TIMED_OUT`. 0 means never.
    uint64_t timeout_ns;
    // Optional: the operation starts once this counter's successes and errors together reach
    // `threshold`.
    cambric_counter after;
    // See `after`.
    uint64_t threshold;
    // The kind of memory that the posted buffer is in, or zero for the host's.
    cambric_memory_kind memory;
} cambric_options;

// A posted operation, until its completion is taken.
typedef struct {
    // Opaque.
    uint64_t bits;
} cambric_operation;

// A message that has come, and that no receive has taken.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // `CAMBRIC_WITH_DATA`, or 0.
    uint32_t flags;
    // Its sender.
    cambric_peer peer;
    // Its whole length. The sender chose it, so check it before allocating.
    uint64_t len;
    // Its tag.
    uint64_t tag;
    // Its immediate data.
    uint64_t data;
} cambric_message;

// A message that has been set aside, until it is received or discarded.
typedef struct {
    // Opaque.
    uint64_t bits;
} cambric_claim;

// A counter's reading. This structure never grows.
typedef struct {
    // Operations that succeeded.
    uint64_t successes;
    // Operations that failed.
    uint64_t errors;
} cambric_count;

// An error in full.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // Its code.
    cambric_status status;
    // The bytes needed after `CAMBRIC_NO_MEMORY`, or those sent after `CAMBRIC_TRUNCATED`.
    uint64_t bytes;
    // A sentence that names the cause.
    char text[240];
    // The cause, after `CAMBRIC_PEER_FAILED` or `CAMBRIC_ACCESS_REFUSED`.
    cambric_fault fault;
    // After `CAMBRIC_DEVICE_FAILED`: the `errno`, the vendor's status or a copy hook's result, or 0.
    int32_t code;
} cambric_error;

// How much a domain may hold. Zero leaves a limit as it is by default, or in the profile.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // Peers that are inserted.
    uint32_t addresses;
    // Peers being talked to at once. Idle ones make room for new ones.
    uint32_t peers;
    // Sends, writes, reads and atomics, until their completion is taken.
    uint32_t sends;
    // Receives, likewise.
    uint32_t receives;
    // Completions, not yet taken, of `cambric_receive_many`'s messages and of immediates.
    uint32_t pieces;
    // Peers' reads and long writes being served.
    uint32_t responses;
    // Writes, reads and atomics that one peer may have under way here.
    uint32_t accesses_per_peer;
    // Messages that await a receive.
    uint32_t unexpected_messages;
    // The longest message that a peer may send before its receive is posted.
    uint32_t eager_bytes;
    // The longest inject. It also bounds an atomic's operands and compare values together.
    uint32_t inject_bytes;
    // Injects and atomics that are held because they could not leave at once.
    uint32_t injects;
    // Regions and windows.
    uint32_t regions;
    // Counters.
    uint32_t counters;
    // Events not yet taken.
    uint32_t events;
    // Registrations with an RDMA card that are kept for reuse.
    uint32_t cached_registrations;
    // The bytes that those may cover.
    size_t cached_bytes;
    // The bytes of messages that await a receive.
    size_t unexpected_bytes;
    // Bytes held for long or early atomics.
    size_t scratch_bytes;
    // Host memory through which a `cambric_memory_kind` is copied. Neither profile has any.
    size_t bounce_bytes;
} cambric_limits;

// The settings of a freestanding domain.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // A `cambric_profile`.
    uint32_t profile;
    // Any of `CAMBRIC_OFFLOAD_CHECKSUMS`, `CAMBRIC_NO_ARP_ANSWERS` and `CAMBRIC_ADMIT_ANYONE`.
    uint32_t flags;
    // How many frames can arrive between two polls without one being dropped.
    uint32_t receive_depth;
    // Bytes that differ on every boot, and that others cannot guess.
    uint8_t seed[16];
    // The card's hardware address.
    uint8_t mac[6];
    // The UDP port. Domains that share a card and an IP address differ in this.
    uint16_t port;
    // The IPv4 address.
    uint8_t ip[4];
    // Optional: the router to other networks.
    uint8_t gateway[4];
    // How many leading bits the addresses on this network share.
    uint16_t prefix_len;
    // Optional: the largest IP packet, if it is not 1,500 bytes.
    uint16_t mtu;
    // Optional: how many peers there can be at once.
    uint32_t peers;
    // Optional: how many sends, writes, reads and atomics.
    uint32_t sends;
    // Optional: how many receives.
    uint32_t receives;
    // Optional: the job's secret, as Linux peers have it in `CAMBRIC_KEY`.
    const char *secret;
    // Optional: any other limits. They override the profile and the three above.
    const cambric_limits *limits;
    // Optional: the IP traffic class, with DSCP in its top six bits and ECN in the others.
    uint16_t traffic_class;
    // Optional: the 802.1Q tag, with the VLAN's id and a priority in the top three bits.
    uint16_t vlan;
    // Optional: how many further source ports, from `port` upwards, data is spread over.
    uint32_t spread;
} cambric_frames_config;

// A received Ethernet frame, which the driver lends. This structure never grows.
typedef struct {
    // Its first byte, which is that of the destination address.
    const uint8_t *bytes;
    // The driver's own name for it, such as an mbuf.
    void *handle;
    // Its length, without the CRC.
    uint32_t len;
    // The driver may set `CAMBRIC_FRAME_VERIFIED`, and the library `CAMBRIC_FRAME_FOREIGN`.
    uint32_t flags;
} cambric_frame;

// What a freestanding domain calls. No callback may call the library on the same domain.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // The first argument of each callback.
    void *context;
    // Nanoseconds on a clock that never goes back.
    uint64_t (*now)(void *context);
    // Queues a frame of `len` bytes and returns where to write it, or null if there is no room.
    // The bytes are written by the time of the next callback.
    uint8_t *(*reserve)(void *context, uint32_t len, uint32_t flags);
    // Starts sending what is queued. Every poll calls it, so that it can retry what the card left.
    void (*flush)(void *context);
    // Lends up to `most` received frames, and returns how many.
    uint32_t (*receive)(void *context, cambric_frame *frames, uint32_t most);
    // Takes back all that the last `receive` lent. It may be null.
    void (*release)(void *context, const cambric_frame *frames, uint32_t count);
    // Hears of a bug in the library, which cannot unwind here. If it is null or returns, the
    // thread spins. The one that was given last serves all domains.
    void (*fatal)(const char *text);
    // Optional, for a card that can gather: as `reserve`, for a frame that goes on with
    // `payload_len` bytes of a posted buffer or of the domain's block. They stay there while
    // `gathering` counts the frame.
    uint8_t *(*gather)(void *context,
                       uint32_t len,
                       uint32_t flags,
                       const uint8_t *payload,
                       uint32_t payload_len);
    // Needed with `gather`: how many of the last frames given to it the card may still read.
    uint32_t (*gathering)(void *context);
    // Optional, with `CAMBRIC_OFFLOAD_CHECKSUMS`: as `reserve`, for a `CAMBRIC_FRAME_PARTIAL` frame
    // of up to `max_segmented` bytes. The card cuts what follows its 42 bytes of headers into at most
    // 64 UDP datagrams of `segment` bytes, but for a shorter last.
    uint8_t *(*reserve_segmented)(void *context, uint32_t len, uint32_t segment);
    // Needed with `reserve_segmented`.
    size_t max_segmented;
} cambric_driver;

// Counts the frames that were not delivered or not sent, by cause.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // For this address, with a wrong checksum.
    uint64_t bad_checksum;
    // For this address, and shorter than their headers say.
    uint64_t truncated;
    // For someone else, or fragments. They were released as foreign.
    uint64_t not_ours;
    // Not sent: the next hop's hardware address was unknown, or there is no route.
    uint64_t no_neighbour;
    // Not sent: longer than the MTU.
    uint64_t too_long;
    // Not sent: too many answers to neighbours or pings were waiting.
    uint64_t no_room;
} cambric_drops;

// How the library reaches a kind of memory. A hook runs inside a call on a domain, on that call's
// thread, and may not use that domain.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // The first argument of each hook.
    void *context;
    // Copies from this kind to the host, and returns 0 once that is done. Any other result fails
    // the operation with `CAMBRIC_DEVICE_FAILED`, and is the error's `code`.
    int (*copy_to_host)(void *context, void *to, const void *from, size_t len);
    // Copies from the host to this kind, likewise.
    int (*copy_from_host)(void *context, void *to, const void *from, size_t len);
    // Optional: lets an RDMA card reach a range. It sets `offset` to where the range starts in a
    // dmabuf and returns the descriptor, which stays the caller's, or returns -1 if there is none.
    int (*dmabuf)(void *context, const void *start, size_t len, uint64_t *offset);
} cambric_memory_hooks;

// Which pages of a buffer go to which pages of a region. Both lists are copied.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // How many numbers each list has.
    uint32_t count;
    // The bytes in a page.
    size_t page_size;
    // The pages of the buffer.
    const uint32_t *from;
    // The page of the region that each goes to.
    const uint32_t *to;
} cambric_pages;

// An operation that has not finished.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // What it will complete as.
    cambric_kind kind;
    // What it waits for.
    cambric_awaited awaits;
    // Always 0.
    uint32_t reserved;
    // The number that `awaits` speaks of, or 0.
    uint64_t amount;
    // The handle that its post gave.
    cambric_operation operation;
    // The context that it was posted with.
    uint64_t context;
    // Its peer, or zero.
    cambric_peer peer;
    // Its tag.
    uint64_t tag;
    // All of this, as a line for a log.
    char text[200];
} cambric_pending;

// A domain's policy. Zero stands for each default, and a time of `UINT64_MAX` for never.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // Any of `CAMBRIC_TALLY_IMMEDIATES`, `CAMBRIC_FAIL_FAST` and `CAMBRIC_KEEP_RECEIVES`.
    uint32_t flags;
    // A `cambric_peer_to_peer`.
    uint32_t peer_to_peer;
    // Always 0.
    uint32_t reserved;
    // How long a peer may leave packets or probes unanswered before it is down.
    uint64_t silence_timeout_ns;
    // How long to keep dialling a peer that has not started or has no room.
    uint64_t connect_timeout_ns;
    // How long posts to a peer that has failed are refused, before one dials it again.
    uint64_t retry_after_ns;
} cambric_policy;

// The end of an operation.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // Whether the operation worked.
    cambric_status status;
    // What it was.
    cambric_kind kind;
    // `CAMBRIC_WITH_DATA`, or 0.
    uint32_t flags;
    // The context that it was posted with.
    uint64_t context;
    // The peer, or zero. A sender that was never inserted has a handle too, and can be answered.
    cambric_peer peer;
    // The bytes sent, stored or accessed.
    uint64_t len;
    // The message's tag.
    uint64_t tag;
    // The peer's immediate data. After an atomic that fetches, the first 8 bytes fetched.
    uint64_t data;
    // The handle that its post gave, which is stale once its last completion is taken.
    cambric_operation operation;
    // Where a message of `cambric_receive_many` starts in its room.
    uint64_t offset;
    // The cause, after `CAMBRIC_PEER_FAILED` or `CAMBRIC_ACCESS_REFUSED`.
    cambric_fault fault;
    // Always 0.
    uint32_t reserved;
} cambric_completion;

// News that belongs to no operation.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // What happened.
    cambric_event_kind kind;
    // To whom.
    cambric_peer peer;
    // What the operations of a peer that is down failed with. Otherwise `CAMBRIC_OK`.
    cambric_status status;
    // Why it is down or stalled.
    cambric_fault fault;
} cambric_event;

// Memory that peers may reach, or a window onto part of it.
typedef struct {
    // Opaque.
    uint64_t bits;
} cambric_region;

// How peers may reach a region or a window.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // `CAMBRIC_READABLE`, `CAMBRIC_WRITABLE`, both, or 0 for a region that is only lent in windows.
    uint32_t rights;
    // Optional: counts peers' writes and atomics that change it. They then come in packets.
    cambric_counter counter;
    // The kind of memory that a region is in, or zero for the host's. A window ignores it.
    cambric_memory_kind memory;
} cambric_region_options;

// How much of a limit is used. This structure never grows.
typedef struct {
    // Now.
    uint32_t in_use;
    // At the most, so far.
    uint32_t high_water;
    // The limit.
    uint32_t limit;
} cambric_usage;

// A domain's statistics. Each usage is that of the limit with its name.
typedef struct {
    // The size of this structure.
    uint32_t size;
    cambric_usage peers;
    cambric_usage sends;
    cambric_usage receives;
    cambric_usage pieces;
    cambric_usage responses;
    cambric_usage injects;
    cambric_usage unexpected_messages;
    // Packets given to the device.
    uint64_t packets_sent;
    // Packets taken from the device.
    uint64_t packets_received;
    // Payload bytes sent, or written to peers by the device.
    uint64_t bytes_sent;
    // Payload bytes received, or read from peers by the device.
    uint64_t bytes_received;
    // Packets sent again after loss.
    uint64_t retransmits;
    // Packets that met receiver-not-ready.
    uint64_t not_ready;
    // Malformed, forged, duplicate and stale packets.
    uint64_t dropped;
    // Packets and connections from those who are not admitted.
    uint64_t strangers;
    // Stalls reported.
    uint64_t stalls;
    // Operations that failed because their peer was gone, or gave up its half.
    uint64_t peer_errors;
    // Remote accesses that were refused, by a peer or here.
    uint64_t access_errors;
    // Messages that did not fit.
    uint64_t truncated;
    // Operations that were cancelled.
    uint64_t cancelled;
    // Operations that timed out.
    uint64_t timed_out;
    // Operations that failed in any other way.
    uint64_t other_errors;
} cambric_stats;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Applies an atomic at `offset` of a peer's region. Those to one peer apply in the order posted.
cambric_status cambric_atomic(cambric_domain domain,
                              cambric_peer peer,
                              const cambric_remote_region *remote,
                              uint64_t offset,
                              const cambric_atomic_request *request,
                              const cambric_options *options,
                              cambric_operation *operation);

// Describes the message that such a `cambric_receive` would get, or is `CAMBRIC_NOT_YET`. It does
// not poll.
cambric_status cambric_peek(cambric_domain domain,
                            cambric_peer from,
                            uint64_t tag,
                            uint64_t ignore,
                            cambric_message *message);

// As `cambric_peek`, and sets the message aside so that no other receive gets it.
cambric_status cambric_claim_message(cambric_domain domain,
                                     cambric_peer from,
                                     uint64_t tag,
                                     uint64_t ignore,
                                     cambric_message *message,
                                     cambric_claim *claim);

// Completes, as `CAMBRIC_KIND_AWAITED`, once there is such a message to peek at, so that the
// caller can sleep until then. It fails as a receive would.
cambric_status cambric_await_message(cambric_domain domain,
                                     cambric_peer from,
                                     uint64_t tag,
                                     uint64_t ignore,
                                     const cambric_options *options,
                                     cambric_operation *operation);

// Receives a claimed message. If the post is refused, the claim still holds.
cambric_status cambric_receive_claimed(cambric_domain domain,
                                       cambric_claim claim,
                                       void *room,
                                       size_t len,
                                       const cambric_options *options,
                                       cambric_operation *operation);

// Throws a claimed message away. Its sender completes as if it had been received.
cambric_status cambric_discard(cambric_domain domain, cambric_claim claim);

// Opens a counter at zero.
cambric_status cambric_open_counter(cambric_domain domain, cambric_counter *counter);

// Has a counter count these `kinds` of the domain's operations from now on, quiet ones too. Each
// kind can have one counter, which it keeps until the domain is closed.
cambric_status cambric_count_operations(cambric_domain domain,
                                        cambric_counter counter,
                                        uint32_t kinds);

// Closes a counter. It is `CAMBRIC_IN_USE` while it counts something or an operation waits for it.
cambric_status cambric_close_counter(cambric_domain domain, cambric_counter counter);

// Reads a counter. It does not poll.
cambric_status cambric_read_counter(cambric_domain domain,
                                    cambric_counter counter,
                                    cambric_count *count);

// Sets a counter. Operations that waited for this start at the next poll.
cambric_status cambric_set_counter(cambric_domain domain,
                                   cambric_counter counter,
                                   cambric_count count);

// Adds to a counter. Operations that waited for this start at the next poll.
cambric_status cambric_add_to_counter(cambric_domain domain,
                                      cambric_counter counter,
                                      cambric_count more);

// Takes in packets, runs timers and sends what is due, without blocking.
cambric_status cambric_poll(cambric_domain domain);

// Flushes, and says for how long the caller may sleep unless a packet comes: 0 if there is work or
// something to take, and `UINT64_MAX` if there is no deadline.
cambric_status cambric_prepare_wait(cambric_domain domain, uint64_t *nanoseconds);

// Stops taking posts, cancels receives, lets sends finish and then tells the peers. Poll and call
// it again for as long as it is `CAMBRIC_NOT_YET`. After `CAMBRIC_OK`, closing loses nothing.
cambric_status cambric_drain(cambric_domain domain);

// As `cambric_drain`, but `CAMBRIC_TIMED_OUT` once `timeout_ns` have passed and a peer has yet to
// confirm. The earliest deadline stands, so each call of a loop may give the same timeout.
cambric_status cambric_drain_within(cambric_domain domain, uint64_t timeout_ns);

// Closes a domain, and lets go of every buffer and block that it was lent. A hosted domain first
// drains, for up to 5 seconds or until its deadline. A freestanding one cannot wait.
//
// It is an error, such as `CAMBRIC_TIMED_OUT`, if something that was sent may not have arrived.
// The domain is closed all the same, unless that error is `CAMBRIC_IN_USE`.
cambric_status cambric_close(cambric_domain domain);

// Describes the latest error of a call on the domain, or of a completion or event taken from it.
cambric_status cambric_last_error(cambric_domain domain, cambric_error *error);

// Freestanding only: how large a block a configuration needs.
cambric_status cambric_block_size(const cambric_frames_config *config, size_t *size);

// Freestanding only: opens a domain in `block`, which needs no alignment and is the library's
// until the domain is closed. One that is too small is `CAMBRIC_NO_MEMORY`, with the size needed
// in `error`, which may be null.
cambric_status cambric_open_frames(const cambric_frames_config *config,
                                   const cambric_driver *driver,
                                   void *block,
                                   size_t size,
                                   cambric_domain *domain,
                                   cambric_error *error);

// Freestanding only: supplies the 6-byte `mac` of the neighbour at the 4-byte `ip`. It is then never
// asked for or changed. A null `mac` leaves it to ARP again.
cambric_status cambric_set_neighbour(cambric_domain domain,
                                     const uint8_t *ip,
                                     const uint8_t *mac);

// Freestanding only: gives the counts of dropped frames.
cambric_status cambric_get_drops(cambric_domain domain, cambric_drops *drops);

// Hosted only: opens a domain on the Linux devices. `settings` is null, or a list of `NAME=VALUE`
// that ends in null, as in `{"transport=udp", "bind=192.0.2.1:7000", NULL}`. They override the
// `CAMBRIC_*` variables. `error` may be null.
cambric_status cambric_open(const char *const *settings,
                            cambric_domain *domain,
                            cambric_error *error);

// Hosted only: as `cambric_open`, with other `limits` than the defaults unless that is null.
cambric_status cambric_open_with_limits(const char *const *settings,
                                        const cambric_limits *limits,
                                        cambric_domain *domain,
                                        cambric_error *error);

// Hosted only: polls, and sleeps when idle, until there is a completion or an event to take, or
// draining has ended. It is `CAMBRIC_NOT_YET` if this time, or that for draining, runs out first.
cambric_status cambric_wait(cambric_domain domain, uint64_t timeout_ns);

// Hosted only: polls, and sleeps when idle, until a counter's successes and errors together reach
// `total`. It is `CAMBRIC_NOT_YET` if the time runs out first.
cambric_status cambric_wait_counter(cambric_domain domain,
                                    cambric_counter counter,
                                    uint64_t total,
                                    uint64_t timeout_ns);

// Hosted only: the descriptor to sleep on after `cambric_prepare_wait`, in an event loop of your
// own. It stays the same.
cambric_status cambric_wait_descriptor(cambric_domain domain, int *descriptor);

// Gives the limits that a domain was opened with.
cambric_status cambric_get_limits(cambric_domain domain, cambric_limits *limits);

// Defines a kind of memory, for all domains and for as long as the process runs. The hooks are
// copied, and `error` may be null.
cambric_status cambric_define_memory(const cambric_memory_hooks *hooks,
                                     cambric_memory_kind *kind,
                                     cambric_error *error);

// Sends a message. Those to one peer are matched in the order posted.
cambric_status cambric_send(cambric_domain domain,
                            cambric_peer to,
                            uint64_t tag,
                            const void *message,
                            size_t len,
                            const cambric_options *options,
                            cambric_operation *operation);

// Sends a copy of a short message: up to the limit `inject_bytes`, from the host's memory. Only
// failure brings a completion.
cambric_status cambric_inject(cambric_domain domain,
                              cambric_peer to,
                              uint64_t tag,
                              const void *message,
                              size_t len,
                              const cambric_options *options);

// Receives the oldest message whose tag equals `tag` outside the bits of `ignore`. A zero `from`
// stands for anyone.
cambric_status cambric_receive(cambric_domain domain,
                               cambric_peer from,
                               uint64_t tag,
                               uint64_t ignore,
                               void *room,
                               size_t len,
                               const cambric_options *options,
                               cambric_operation *operation);

// Receives many messages into one room of the host's memory, end to end and unaligned. Each has a
// completion, with its `offset`. The last is `CAMBRIC_KIND_ROOM_RELEASED`, when fewer than
// `min_free` bytes are left or the next message does not fit.
cambric_status cambric_receive_many(cambric_domain domain,
                                    cambric_peer from,
                                    uint64_t tag,
                                    uint64_t ignore,
                                    void *room,
                                    size_t len,
                                    size_t min_free,
                                    const cambric_options *options,
                                    cambric_operation *operation);

// Writes pages of `source` to pages of a peer's region, counted from `offset`, in any order and
// with one completion. With `CAMBRIC_WITH_DATA`, each page carries the data. It takes one of the
// limit on sends, and up to one more for each page.
cambric_status cambric_write_pages(cambric_domain domain,
                                   cambric_peer peer,
                                   const cambric_remote_region *remote,
                                   uint64_t offset,
                                   const cambric_pages *pages,
                                   const void *source,
                                   size_t len,
                                   const cambric_options *options,
                                   cambric_operation *operation);

// Completes, as `CAMBRIC_KIND_TALLY` with the bytes written, once `count` writes that carry `data`
// have landed here, however early. A zero `from` stands for anyone. The domain's policy must have
// `CAMBRIC_TALLY_IMMEDIATES` before the first one comes.
cambric_status cambric_expect_immediates(cambric_domain domain,
                                         cambric_peer from,
                                         uint32_t data,
                                         uint32_t count,
                                         const cambric_options *options,
                                         cambric_operation *operation);

// Writes the text of a peer's address or, for a zero peer, the domain's own.
cambric_status cambric_address(cambric_domain domain, cambric_peer peer, char *text, size_t size);

// Makes a peer of the text of an address, or of `IP:PORT`. Nothing is sent until it is used. A full
// address is one process for ever, and `IP:PORT` follows a restart.
cambric_status cambric_insert_peer(cambric_domain domain, const char *address, cambric_peer *peer);

// Removes a peer. Its unfinished operations fail, and its handle goes stale.
cambric_status cambric_remove_peer(cambric_domain domain, cambric_peer peer);

// Starts the handshake with a peer, as its first operation would. Poll and call it again for as
// long as it is `CAMBRIC_NOT_YET`.
cambric_status cambric_reach(cambric_domain domain, cambric_peer peer);

// Reaches a peer and keeps in touch, so that its end is an event even if no operation waits for
// it. A `watched` of 0 stops that.
cambric_status cambric_watch(cambric_domain domain, cambric_peer peer, uint32_t watched);

// Describes up to `most` unfinished operations, and sets `count` to how many there are, which may
// be more. Only the first of `list` needs its `size`.
cambric_status cambric_list_pending(cambric_domain domain,
                                    cambric_pending *list,
                                    size_t most,
                                    size_t *count);

// Gives a domain's policy, with the defaults spelt out.
cambric_status cambric_get_policy(cambric_domain domain, cambric_policy *policy);

// Replaces a domain's whole policy.
cambric_status cambric_set_policy(cambric_domain domain, const cambric_policy *policy);

// Asks for an operation to end as `CAMBRIC_CANCELLED`. It is `CAMBRIC_STALE` if it is too late for
// that. Either way the operation has exactly one completion.
cambric_status cambric_cancel(cambric_domain domain, cambric_operation operation);

// Takes the oldest completion, or is `CAMBRIC_NOT_YET`. It does not poll.
cambric_status cambric_next_completion(cambric_domain domain, cambric_completion *completion);

// As `cambric_next_completion`, for up to `most` at far less cost for each, and sets `count` to how
// many it took. A failure comes alone, and others may be left until it is `CAMBRIC_NOT_YET`. Only
// the first of `list` needs its `size`.
cambric_status cambric_next_completions(cambric_domain domain,
                                        cambric_completion *list,
                                        size_t most,
                                        size_t *count);

// Takes the oldest event, or is `CAMBRIC_NOT_YET`. It does not poll. Events that found no room are
// reported once, as `CAMBRIC_LIMIT_REACHED`.
cambric_status cambric_next_event(cambric_domain domain, cambric_event *event);

// Opens memory to whoever has its `remote`, until it is revoked or the domain is closed.
cambric_status cambric_register(cambric_domain domain,
                                void *memory,
                                size_t len,
                                uint32_t rights,
                                cambric_region *region,
                                cambric_remote_region *remote);

// As `cambric_register`, with a counter or a kind of memory.
cambric_status cambric_register_with(cambric_domain domain,
                                     void *memory,
                                     size_t len,
                                     const cambric_region_options *options,
                                     cambric_region *region,
                                     cambric_remote_region *remote);

// Lends `len` bytes at `offset` of a region, under a key and rights of their own. Peers count
// offsets from the window's start. A region that is only readable has no writable window.
cambric_status cambric_open_window(cambric_domain domain,
                                   cambric_region region,
                                   size_t offset,
                                   size_t len,
                                   const cambric_region_options *options,
                                   cambric_region *window,
                                   cambric_remote_region *remote);

// Ends all access to a region or a window. An access that was under way fails. A region is
// `CAMBRIC_IN_USE` while it has windows.
cambric_status cambric_revoke(cambric_domain domain, cambric_region region);

// Writes at `offset` of a peer's region. It completes once the bytes are there.
cambric_status cambric_write(cambric_domain domain,
                             cambric_peer peer,
                             const cambric_remote_region *remote,
                             uint64_t offset,
                             const void *source,
                             size_t len,
                             const cambric_options *options,
                             cambric_operation *operation);

// Reads from `offset` of a peer's region.
cambric_status cambric_read(cambric_domain domain,
                            cambric_peer peer,
                            const cambric_remote_region *remote,
                            uint64_t offset,
                            void *room,
                            size_t len,
                            const cambric_options *options,
                            cambric_operation *operation);

// Gives a domain's statistics.
cambric_status cambric_get_stats(cambric_domain domain, cambric_stats *stats);

// What a status means, as a string that lasts for ever.
const char *cambric_status_text(int32_t status);

// The `CAMBRIC_ABI_VERSION` of the library itself, which may be later than a program's header.
uint32_t cambric_abi_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CAMBRIC_H */
