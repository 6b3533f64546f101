/* mqttload: a load generator for MQTT 3.1.1 on loopback. Linux, libc only.
 *
 *     cc -O2 -o mqttload mqttload.c
 *     mqttload --host=127.0.0.1,127.0.0.2 --qos=1 --topics=1 --subscribers=1 --window=100
 *
 * Each topic has one publisher, and its subscribers are on the following hosts. Each payload starts
 * with its number, and a subscriber that misses one or gets one twice fails the run.
 * Exit status: 0 clean, 1 the run failed (the JSON line has "error"), 2 bad arguments.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <getopt.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

static const char USAGE[] =
    "usage: mqttload [options]\n"
    "  --host A,...     127.x.y.z addresses (127.0.0.1); the login is guest/guest on port 1883\n"
    "  --qos N          0, or 1 with persistent sessions (0)\n"
    "  --topics N       each with one publisher (1)\n"
    "  --subscribers N  of each topic (1)\n"
    "  --window N       of a topic's messages, those not acknowledged or not delivered to all (1)\n"
    "  --seconds S      publish for so long (5)\n";

enum { CONNECT = 0x10, CONNACK = 0x20, PUBLISH = 0x30, PUBACK = 0x40, SUBSCRIBE = 0x82, SUBACK = 0x90 };
enum { PAYLOAD_BYTES = 100, MAX_HOSTS = 9, MAX_COUNT = 1000, INPUT_BYTES = 128 << 10, STALL_S = 30 };

/* A topic's publisher is followed by its subscribers. Every packet has a length of one byte. */
typedef struct Client {
    int fd;
    char topic[16];
    struct Client *publisher;
    long sent, done;          /* `done` counts acknowledgements, or a subscriber's messages. */
    long everywhere, *copies; /* Delivered to all, and the deliveries of each in the window. */
    size_t rest_bytes;
    uint8_t rest[132];
} Client;

static struct in_addr hosts[MAX_HOSTS];
static long host_count, qos, topics = 1, subscribers = 1, window = 1, delivered;
static double seconds = 5, began_s;
static uint8_t input[INPUT_BYTES], output[2 * INPUT_BYTES], *cursor = output;

static double now_s(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static _Noreturn void report(const char *error) {
    printf("{\"delivered\": %ld, \"delivered_per_s\": %.0f, \"error\": \"%s\"}\n", delivered,
           delivered / (now_s() - began_s), error);
    exit(error[0] ? 1 : 0);
}

/* Writing */

static void put16(unsigned value) { *cursor++ = value >> 8, *cursor++ = value; }

static void put_string(const char *text) { put16(strlen(text)), cursor = (uint8_t *)stpcpy((char *)cursor, text); }

static uint8_t *open_packet(int header) { return *cursor = header, cursor += 2; }

static void close_packet(uint8_t *body) { body[-1] = cursor - body; }

static void flush(Client *client) {
    if (cursor > output && send(client->fd, output, cursor - output, MSG_NOSIGNAL) != cursor - output)
        report("the broker takes no more");
    cursor = output;
}

static void fill_window(Client *publisher) {
    long oldest = qos && publisher->done < publisher->everywhere ? publisher->done : publisher->everywhere;
    for (; publisher->sent < oldest + window; publisher->sent++) {
        uint8_t *body = open_packet(PUBLISH | qos << 1);
        put_string(publisher->topic);
        if (qos) put16(publisher->sent % 65535 + 1);
        memset(cursor, 'x', PAYLOAD_BYTES), memcpy(cursor, &publisher->sent, sizeof(long));
        cursor += PAYLOAD_BYTES, close_packet(body);
    }
    flush(publisher);
}

/* Connecting */

static void ask(Client *client, uint8_t *body, int answer, int size, int code) {
    close_packet(body), flush(client);
    if (recv(client->fd, input, size, MSG_WAITALL) != size || input[0] != answer || input[size - 1] != code)
        report(answer == CONNACK ? "a login was refused" : "a subscription was refused");
}

static void open_client(Client *client, long number, long host) {
    struct sockaddr_in address = {AF_INET, htons(1883), hosts[host % host_count], {0}};
    struct timeval patience = {STALL_S, 0};
    client->fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(client->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(client->fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(client->fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (connect(client->fd, (struct sockaddr *)&address, sizeof address)) report(strerror(errno));
    char id[48];
    sprintf(id, "load-%d-%ld", getpid(), number);
    uint8_t *body = open_packet(CONNECT);
    put_string("MQTT"), *cursor++ = 4, *cursor++ = qos ? 0xC0 : 0xC2, put16(0);
    put_string(id), put_string("guest"), put_string("guest");
    ask(client, body, CONNACK, 4, 0);
    if (client == client->publisher) return;
    body = open_packet(SUBSCRIBE);
    put16(1), put_string(client->publisher->topic), *cursor++ = qos;
    ask(client, body, SUBACK, 5, qos);
}

/* Reading */

static void take_message(Client *subscriber, const uint8_t *packet) {
    Client *publisher = subscriber->publisher;
    const uint8_t *payload = packet + 2 + packet[1] - PAYLOAD_BYTES;
    if (packet[0] != (PUBLISH | qos << 1) || packet[1] < PAYLOAD_BYTES) report("an unexpected packet");
    if (memcmp(payload, &subscriber->done, sizeof(long))) report("a message is missing or repeated");
    if (qos) *cursor++ = PUBACK, *cursor++ = 2, cursor = mempcpy(cursor, payload - 2, 2);
    long *copies = &publisher->copies[subscriber->done++ % window];
    if (++*copies == subscribers) *copies = 0, publisher->everywhere++;
    delivered++;
}

static void read_from(Client *client) {
    uint8_t *at = input, *end = mempcpy(input, client->rest, client->rest_bytes);
    ssize_t size = recv(client->fd, end, input + INPUT_BYTES - end, 0);
    if (size <= 0) report("the broker closed a connection");
    for (end += size; end - at >= 2 && end - at >= 2 + (at[1] & 0x7F); at += 2 + at[1]) {
        if (at[1] & 0x80) report("a packet is too long");
        if (client != client->publisher) take_message(client, at);
        else if (at[0] == PUBACK) client->done++;
    }
    memcpy(client->rest, at, client->rest_bytes = end - at);
    flush(client);
}

static void run(void) {
    long per_topic = subscribers + 1;
    Client *clients = calloc(topics * per_topic, sizeof(Client));
    int poller = epoll_create1(0);
    for (long number = 0; number < topics * per_topic; number++) {
        Client *client = clients + number;
        client->publisher = client - number % per_topic;
        snprintf(client->topic, sizeof client->topic, "%d/%d", getpid(), (int)(number / per_topic));
        client->copies = calloc(window, sizeof(long));
        open_client(client, number, number / per_topic + number % per_topic);
        epoll_ctl(poller, EPOLL_CTL_ADD, client->fd, &(struct epoll_event){EPOLLIN, {.ptr = client}});
    }
    usleep(300000); /* RabbitMQ's other nodes learn of a subscription after its SUBACK. */
    began_s = now_s();
    for (long topic = 0; topic < topics; topic++) fill_window(clients + topic * per_topic);
    while (now_s() < began_s + seconds || !delivered) {
        struct epoll_event events[256];
        int count = epoll_wait(poller, events, 256, STALL_S * 1000);
        if (!count) report("nothing arrives");
        for (int n = 0; n < count; n++) read_from(events[n].data.ptr);
        for (int n = 0; n < count; n++) fill_window(((Client *)events[n].data.ptr)->publisher);
    }
}

static bool add_hosts(char *list) {
    for (char *host; (host = strsep(&list, ",")); host_count++)
        if (host_count == MAX_HOSTS || strncmp(host, "127.", 4) || inet_pton(AF_INET, host, hosts + host_count) != 1)
            return false;
    return true;
}

int main(int argc, char **argv) {
    static const struct option NAMES[] = {
        {"host", 1, 0, 'h'},        {"qos", 1, 0, 'q'},    {"topics", 1, 0, 't'},
        {"subscribers", 1, 0, 'u'}, {"window", 1, 0, 'w'}, {"seconds", 1, 0, 's'}, {0},
    };
    bool is_valid = true;
    for (int name; (name = getopt_long(argc, argv, "", NAMES, NULL)) != -1;) {
        long *count = name == 't' ? &topics : name == 'u' ? &subscribers : name == 'w' ? &window : NULL;
        if (count) is_valid &= (*count = atol(optarg)) >= 1 && *count <= MAX_COUNT;
        else if (name == 'h') is_valid &= add_hosts(optarg);
        else if (name == 'q') is_valid &= (qos = atol(optarg)) == 0 || qos == 1;
        else is_valid &= name == 's' && (seconds = atof(optarg)) > 0;
    }
    if (!is_valid || optind < argc) return fputs(USAGE, stderr), 2;
    if (!host_count) hosts[host_count++].s_addr = htonl(INADDR_LOOPBACK);
    run(), report("");
}
