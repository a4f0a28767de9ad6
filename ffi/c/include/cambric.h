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

// Room for the text of any address, with its closing zero.
#define CAMBRIC_ADDRESS_SIZE 256

// A block of this size is enough for the small profile with no limit raised, on any target.
#define CAMBRIC_SMALL_BLOCK_SIZE 65536

// In a configuration: the card finishes UDP checksums, so frames may be `CAMBRIC_FRAME_PARTIAL`.
#define CAMBRIC_OFFLOAD_CHECKSUMS 1

// In a configuration: something else answers ARP requests for this IP address.
#define CAMBRIC_NO_ARP_ANSWERS 2

// In a received frame: the card has verified its UDP checksum.
#define CAMBRIC_FRAME_VERIFIED 1

// In a released frame: it is for the application, as it is ARP or another port's or protocol's.
#define CAMBRIC_FRAME_FOREIGN 2

// In a frame to send: it is UDP from byte 34 on, and bytes 40 and 41 hold the sum of the
// pseudo-header, which the card must finish.
#define CAMBRIC_FRAME_PARTIAL 4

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

// Peers may read the region.
#define CAMBRIC_READABLE 1

// Peers may write it. An atomic that fetches and changes needs both rights.
#define CAMBRIC_WRITABLE 2

// The ABI's major version times 1,000, plus its minor version. A minor version only adds. The
// major version is also the number in `libcambric.so.1`.
#define CAMBRIC_ABI_VERSION 1000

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
    // The operation was cancelled.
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

// What finished. Later versions may add kinds, for calls that they add.
enum cambric_kind
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    // A send.
    CAMBRIC_KIND_SEND = 1,
    // A receive.
    CAMBRIC_KIND_RECEIVE,
    // A write to a peer.
    CAMBRIC_KIND_WRITE,
    // A read from a peer.
    CAMBRIC_KIND_READ,
    // An atomic.
    CAMBRIC_KIND_ATOMIC,
    // A peer's write that carried data. It has no context.
    CAMBRIC_KIND_IMMEDIATE,
};
#ifndef __cplusplus
typedef uint32_t cambric_kind;
#endif // __cplusplus

// What happened to a peer. Later versions may add kinds.
enum cambric_event_kind
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    // It died, closed or became unreachable, and its operations have failed. `cambric_last_error`
    // gives the cause.
    CAMBRIC_EVENT_PEER_DOWN = 1,
    // It has restarted, and its handle now names the new process.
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

// The options of one operation. Every post takes null for none, and null for its `operation` too.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // Any of `CAMBRIC_WITH_DATA`, `MORE`, `FENCE`, `QUIET` and `DELIVERED`.
    uint32_t flags;
    // A number that the completion hands back.
    uint64_t context;
    // Immediate data, which the peer finds in its completion of a message or a write.
    uint64_t data;
    // After this long the operation ends with `CAMBRIC_TIMED_OUT`. 0 means never.
    uint64_t timeout_ns;
} cambric_options;

// A posted operation, until its completion is taken.
typedef struct {
    // Opaque.
    uint64_t bits;
} cambric_operation;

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
} cambric_error;

// The settings of a freestanding domain.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // A `cambric_profile`.
    uint32_t profile;
    // Either or both of `CAMBRIC_OFFLOAD_CHECKSUMS` and `CAMBRIC_NO_ARP_ANSWERS`.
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
} cambric_driver;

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
} cambric_completion;

// News that belongs to no operation.
typedef struct {
    // The size of this structure.
    uint32_t size;
    // What happened.
    cambric_event_kind kind;
    // To whom.
    cambric_peer peer;
} cambric_event;

// Memory that peers may reach.
typedef struct {
    // Opaque.
    uint64_t bits;
} cambric_region;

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

// Writes the text of a peer's address or, for a zero peer, the domain's own.
cambric_status cambric_address(cambric_domain domain, cambric_peer peer, char *text, size_t size);

// Makes a peer of the text of an address, or of `IP:PORT`. Nothing is sent until it is used.
cambric_status cambric_insert_peer(cambric_domain domain, const char *address, cambric_peer *peer);

// Removes a peer. Its unfinished operations fail, and its handle goes stale.
cambric_status cambric_remove_peer(cambric_domain domain, cambric_peer peer);

// Takes in packets, runs timers and sends what is due, without blocking.
cambric_status cambric_poll(cambric_domain domain);

// Flushes, and says for how long the caller may sleep unless a packet comes: 0 if there is work or
// something to take, and `UINT64_MAX` if there is no deadline.
cambric_status cambric_prepare_wait(cambric_domain domain, uint64_t *nanoseconds);

// Stops taking posts, cancels receives, lets sends finish and then tells the peers. Poll and call
// it again for as long as it is `CAMBRIC_NOT_YET`; after that, closing loses nothing.
cambric_status cambric_drain(cambric_domain domain);

// Closes a domain, and lets go of every buffer and block that it was lent. A hosted domain first
// drains for up to 5 seconds.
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

// Hosted only: opens a domain on the Linux devices. `settings` is null, or a list of `NAME=VALUE`
// that ends in null, as in `{"transport=udp", "bind=192.0.2.1:7000", NULL}`. They override the
// `CAMBRIC_*` variables. `error` may be null.
cambric_status cambric_open(const char *const *settings,
                            cambric_domain *domain,
                            cambric_error *error);

// Hosted only: polls, and sleeps when idle, until there is a completion or an event to take. It is
// `CAMBRIC_NOT_YET` if the time runs out first.
cambric_status cambric_wait(cambric_domain domain, uint64_t timeout_ns);

// Hosted only: the descriptor to sleep on after `cambric_prepare_wait`, in an event loop of your
// own. It stays the same.
cambric_status cambric_wait_descriptor(cambric_domain domain, int *descriptor);

// Sends a message. Those to one peer are matched in the order posted.
cambric_status cambric_send(cambric_domain domain,
                            cambric_peer to,
                            uint64_t tag,
                            const void *message,
                            size_t len,
                            const cambric_options *options,
                            cambric_operation *operation);

// Sends a copy of a short message: up to 4,096 bytes, or 128 in the small profile. Only failure
// brings a completion.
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

// Asks for an operation to end as `CAMBRIC_CANCELLED`. It is `CAMBRIC_STALE` if it is too late for
// that. Either way the operation has exactly one completion.
cambric_status cambric_cancel(cambric_domain domain, cambric_operation operation);

// Takes the oldest completion, or is `CAMBRIC_NOT_YET`. It does not poll.
cambric_status cambric_next_completion(cambric_domain domain, cambric_completion *completion);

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

// Ends all access to a region. An access that was under way fails.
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

// What a status means, as a string that lasts for ever.
const char *cambric_status_text(int32_t status);

// The `CAMBRIC_ABI_VERSION` of the library itself, which may be later than a program's header.
uint32_t cambric_abi_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CAMBRIC_H */
