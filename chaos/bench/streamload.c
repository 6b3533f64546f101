/* streamload: a load generator for RabbitMQ's stream protocol on loopback. Linux, libc only.
 *
 *     cc -O2 -o streamload streamload.c
 *     streamload --mode=publish --host=127.0.0.1 --queue=log --seconds=5
 *
 * One connection writes to a stream that exists and is empty, or replays one that it wrote. Each
 * body starts with its offset, which the replay checks. It checks the CRC of one chunk in 64.
 * Exit status: 0 clean, 1 the run failed (the JSON line has "error"), 2 bad arguments.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

static const char USAGE[] =
    "usage: streamload [options]\n"
    "  --mode M      publish or consume (publish)\n"
    "  --host A      a 127.x.y.z address (127.0.0.1); the login is guest/guest on vhost /\n"
    "  --port N      (5552)\n"
    "  --queue NAME  the stream (load)\n"
    "  --count N     messages to publish, or that the stream holds\n"
    "  --seconds S   publish for so long without --count; replay again until then (5)\n"
    "  --size N      body bytes, at least 8 (100)\n"
    "  --batch N     messages in a frame (100)\n"
    "  --window N    unconfirmed messages (10000)\n"
    "  --name NAME   publish as a named producer\n"
    "  --credit N    chunks under way to the consumer (10)\n";

typedef uint8_t u8;
typedef uint32_t u32;
typedef uint64_t u64;

enum {
    DECLARE_PUBLISHER = 1, PUBLISH, CONFIRM, PUBLISH_ERROR, SUBSCRIBE = 7, DELIVER, CREDIT,
    UNSUBSCRIBE = 12, METADATA_UPDATE = 16, PEER_PROPERTIES, SASL_HANDSHAKE, SASL_AUTHENTICATE,
    TUNE, OPEN, CLOSE, RESPONSE = 0x8000,
};
enum { FRAME_MAX = 1 << 20, INPUT_BYTES = 64 << 20, READ_BYTES = 1 << 20, STALL_S = 60 };
enum { SECTION_BYTES = 8, CHUNK_HEADER_BYTES = 48, CRC_EVERY = 64 };

static struct {
    const char *mode, *host, *queue, *name;
    u64 port, count, size, batch, window, credit;
    double seconds;
} opt = {"publish", "127.0.0.1", "load", "", 5552, 0, 100, 100, 10000, 10, 5};

static int fd;
static u8 output[FRAME_MAX + 4], *cursor, input[INPUT_BYTES];
static size_t input_start, input_end;
static u64 confirmed, delivered, chunks;
static double started_s, started_cpu_s;

static double clock_s(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static double elapsed_s(void) { return clock_s(CLOCK_MONOTONIC) - started_s; }

static _Noreturn void finish(const char *error) {
    double seconds = elapsed_s(), cpu_s = clock_s(CLOCK_PROCESS_CPUTIME_ID) - started_cpu_s;
    printf("{\"confirmed\": %" PRIu64 ", \"delivered\": %" PRIu64 ", \"chunks\": %" PRIu64
           ", \"seconds\": %.3f, \"confirmed_per_s\": %.0f, \"delivered_per_s\": %.0f"
           ", \"own_cpu_percent\": %.0f, \"error\": \"%s\"}\n",
           confirmed, delivered, chunks, seconds, confirmed / seconds, delivered / seconds,
           100 * cpu_s / seconds, error);
    exit(*error != 0);
}

/* Writing */

static void put(u64 value, int bytes) {
    while (bytes--) *cursor++ = value >> 8 * bytes;
}

static void put_text(const char *text) {
    put(strlen(text), 2);
    cursor = mempcpy(cursor, text, strlen(text));
}

static void begin(int key) {
    cursor = output + 4;
    put(key, 2), put(1, 2);
}

static void begin_request(int key) { begin(key), put(key, 4); }

static void send_frame(void) {
    u32 size = htonl(cursor - output - 4);
    memcpy(output, &size, 4);
    for (u8 *at = output; at < cursor;) {
        ssize_t sent = send(fd, at, cursor - at, MSG_NOSIGNAL);
        if (sent < 0) finish(strerror(errno));
        at += sent;
    }
}

/* Reading */

static u32 get16(const u8 *at) { return at[0] << 8 | at[1]; }
static u32 get32(const u8 *at) { return get16(at) << 16 | get16(at + 2); }
static u64 get64(const u8 *at) { return (u64)get32(at) << 32 | get32(at + 4); }

static void buffer_at_least(size_t bytes) {
    if (bytes > INPUT_BYTES - READ_BYTES) finish("a frame is too large");
    if (input_end - input_start >= bytes) return;
    memmove(input, input + input_start, input_end -= input_start); /* It stays in the cache. */
    for (input_start = 0; input_end < bytes;) {
        ssize_t got = recv(fd, input + input_end, READ_BYTES, 0);
        if (got <= 0) finish(got ? strerror(errno) : "the broker hung up");
        input_end += got;
    }
}

/* What follows the version in the next frame with that key. It lasts until the next call. */
static const u8 *await(u32 wanted, u32 *size) {
    for (;;) {
        buffer_at_least(4);
        u32 frame_bytes = get32(input + input_start);
        if (frame_bytes < 4) finish("a frame is too short");
        buffer_at_least(4 + (size_t)frame_bytes);
        const u8 *frame = input + input_start + 4;
        input_start += 4 + frame_bytes;
        u32 key = get16(frame);
        if (key == wanted) return *size = frame_bytes - 4, frame + 4;
        if (key == PUBLISH_ERROR) finish("a publish failed");
        if (key == METADATA_UPDATE) finish("the stream became unavailable");
        if (key == CLOSE) finish("the broker closed the connection");
    }
}

static void call(const char *refusal) {
    u32 size, key = get16(output + 4);
    send_frame();
    if (get16(await(RESPONSE | key, &size) + 4) != 1) finish(refusal);
}

static void open_connection(struct in_addr host) {
    struct sockaddr_in address = {AF_INET, htons(opt.port), host, {0}};
    struct timeval stall = {STALL_S, 0};
    fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &stall, sizeof stall);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &stall, sizeof stall);
    if (connect(fd, (struct sockaddr *)&address, sizeof address)) finish(strerror(errno));
    begin_request(PEER_PROPERTIES), put(0, 4), call("the properties were refused");
    begin_request(SASL_HANDSHAKE), call("no mechanisms were offered");
    begin_request(SASL_AUTHENTICATE), put_text("PLAIN"), put(12, 4);
    cursor = mempcpy(cursor, "\0guest\0guest", 12);
    call("the login was refused");
    await(TUNE, &(u32){0});
    begin(TUNE), put(FRAME_MAX, 4), put(0, 4), send_frame();
    begin_request(OPEN), put_text("/"), call("the virtual host was refused");
}

static void start_clocks(void) {
    started_s = clock_s(CLOCK_MONOTONIC), started_cpu_s = clock_s(CLOCK_PROCESS_CPUTIME_ID);
}

/* Publishing */

static void send_batch(u64 first, u64 count) {
    begin(PUBLISH), put(0, 1), put(count, 4);
    for (u64 offset = first; offset < first + count; offset++) {
        put(offset + 1, 8), put(SECTION_BYTES + opt.size, 4);
        put(0x005375b0, 4), put(opt.size, 4), put(offset, 8); /* An AMQP 1.0 data section. */
        cursor += opt.size - 8;
    }
    send_frame();
}

static void take_confirms(void) {
    u32 size;
    const u8 *confirm = await(CONFIRM, &size);
    if (size != 5 + 8 * (u64)get32(confirm + 1)) finish("a confirm is malformed");
    u64 count = get32(confirm + 1);
    for (const u8 *id = confirm + 5; id < confirm + size; id += 8)
        if (get64(id) - confirmed - 1 >= count) finish("a confirm is out of order");
    confirmed += count;
}

static void publish(void) {
    begin_request(DECLARE_PUBLISHER), put(0, 1), put_text(opt.name), put_text(opt.queue);
    call("the publisher was refused");
    for (size_t at = 0; at < sizeof output; at++) output[at] = random();
    start_clocks();
    u64 sent = 0;
    while (opt.count ? sent < opt.count : elapsed_s() < opt.seconds) {
        u64 count = opt.count ? MIN(opt.batch, opt.count - sent) : opt.batch;
        while (sent + count - confirmed > opt.window) take_confirms();
        send_batch(sent, count);
        sent += count;
    }
    while (confirmed < sent) take_confirms();
}

/* Replaying */

static u32 crc_of(const u8 *data, size_t size) {
    static u32 table[256];
    for (u32 byte = 0; !table[255]; byte++) {
        u32 crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
        table[byte] = crc;
    }
    u32 crc = ~0u;
    while (size--) crc = crc >> 8 ^ table[(u8)crc ^ *data++];
    return ~crc;
}

/* Returns the offset after the chunk. */
static u64 take_chunk(u64 offset) {
    u32 size;
    const u8 *header = await(DELIVER, &size) + 1, *at = header + CHUNK_HEADER_BYTES;
    if (size < 1 + CHUNK_HEADER_BYTES || get32(header + 36) > size - 1 - CHUNK_HEADER_BYTES)
        finish("a chunk is cut short");
    const u8 *end = at + get32(header + 36);
    if (get64(header + 24) != offset) finish("a chunk has the wrong offset");
    if (chunks++ % CRC_EVERY == 0 && crc_of(at, end - at) != get32(header + 32))
        finish("a chunk fails its checksum");
    for (u32 left = get16(header + 2); left; left--, at += 4 + get32(at))
        if (end - at < 4 + SECTION_BYTES + 8 || get64(at + 4 + SECTION_BYTES) != offset++)
            finish("a message is not the one that was written at its offset");
    return offset;
}

static void consume(void) {
    start_clocks();
    do {
        begin_request(SUBSCRIBE), put(0, 1), put_text(opt.queue), put(1, 2), put(opt.credit, 2);
        put(0, 4), call("the subscription was refused");
        for (u64 offset = 0, owed = 0; offset < opt.count;) {
            u64 next_offset = take_chunk(offset);
            delivered += next_offset - offset, offset = next_offset;
            if (2 * ++owed < opt.credit) continue;
            begin(CREDIT), put(0, 1), put(owed, 2), send_frame();
            owed = 0;
        }
        begin_request(UNSUBSCRIBE), put(0, 1), call("the subscription could not be ended");
    } while (elapsed_s() < opt.seconds);
}

/* Options */

static _Noreturn void usage(void) { fputs(USAGE, stderr), exit(2); }

static u64 number(u64 lowest, u64 highest) {
    char *end;
    u64 value = strtoull(optarg, &end, 10);
    if (end == optarg || *end || value < lowest || value > highest) usage();
    return value;
}

static void parse_options(int argc, char **argv) {
    static const struct option OPTIONS[] = {
        {"mode", 1, 0, 'm'},  {"host", 1, 0, 'h'},    {"port", 1, 0, 'p'},   {"queue", 1, 0, 'q'},
        {"count", 1, 0, 'n'}, {"seconds", 1, 0, 't'}, {"size", 1, 0, 's'},   {"batch", 1, 0, 'b'},
        {"name", 1, 0, 'a'},  {"window", 1, 0, 'w'},  {"credit", 1, 0, 'c'}, {0},
    };
    for (int option; (option = getopt_long(argc, argv, "", OPTIONS, NULL)) != -1;) {
        switch (option) {
        case 'm': opt.mode = optarg; break;
        case 'h': opt.host = optarg; break;
        case 'q': opt.queue = optarg; break;
        case 'a': opt.name = optarg; break;
        case 't': opt.seconds = atof(optarg); break;
        case 'p': opt.port = number(1, 65535); break;
        case 'n': opt.count = number(1, 1ull << 40); break;
        case 's': opt.size = number(8, FRAME_MAX); break;
        case 'b': opt.batch = number(1, FRAME_MAX); break;
        case 'w': opt.window = number(1, 100000); break;
        case 'c': opt.credit = number(1, 65535); break;
        default: usage();
        }
    }
    bool fits = 9 + opt.batch * (12 + SECTION_BYTES + opt.size) <= FRAME_MAX;
    bool has_short_names = strlen(opt.queue) < 256 && strlen(opt.name) < 256;
    if (optind < argc || !fits || !has_short_names || opt.batch > opt.window) usage();
}

int main(int argc, char **argv) {
    parse_options(argc, argv);
    bool is_publishing = !strcmp(opt.mode, "publish");
    struct in_addr host;
    if (!inet_aton(opt.host, &host) || ntohl(host.s_addr) >> 24 != 127) usage();
    if (!is_publishing && (strcmp(opt.mode, "consume") || !opt.count)) usage();
    start_clocks();
    open_connection(host);
    is_publishing ? publish() : consume();
    finish("");
}
