/* mqttload: a broker-neutral MQTT 3.1.1 / 5 load generator. See mqttload.md.
 *
 * Build: cc -O2 mqttload.c -o mqttload -lssl -lcrypto   (Linux, OpenSSL >= 1.1.1)
 *
 * One thread drives all publishers and subscribers, so they share a clock and
 * every delivery can be checked against what was sent.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <getopt.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

enum { CONNECT = 1, CONNACK, PUBLISH, PUBACK, SUBSCRIBE = 8, SUBACK, DISCONNECT = 14 };
enum { EXIT_UNDELIVERED = 1, EXIT_ERROR = 2 };
enum { BATCH_BYTES = 16000, READ_BYTES = 65536, PARALLEL_CONNECTS = 32, MAX_NAME = 100 };

/* Every payload starts with this head. Numbers are padded on the left with
 * spaces, which keeps the JSON valid and puts each field at a fixed offset. */
#define HEAD "{\"id\":\"s-%05ld\",\"seq\":%10d,\"t\":%16d,\"temp\":21.5,\"pad\":\""
enum { ID_AT = 9, ID_LEN = 5, SEQ_AT = 22, SEQ_LEN = 10, T_AT = 37, T_LEN = 16, MIN_SIZE = 75 };

/* ---- Options ---- */

static struct {
    const char *host, *port, *cafile, *cert, *key, *mode, *prefix, *share;
    long mqtt, pubs, subs, count, size, qos, window, e2e_window, topics, rate;
    long persistent, own_topics, unbatched, conns, hold, broker_pid, timeout, stall;
} opt = {
    .host = "127.0.0.1", .mode = "live", .prefix = "load", .mqtt = 4, .pubs = 1, .subs = 1,
    .count = 100000, .size = 128, .window = 64, .e2e_window = -1, .topics = 1,
    .conns = 1000, .hold = 1, .timeout = 60, .stall = 10,
};

static const struct {
    const char *name, **text;
    long *number, min, max; /* min == max marks a flag */
    const char *help;
} specs[] = {
    {"host", &opt.host, 0, 0, 0, "broker host (127.0.0.1)"},
    {"port", &opt.port, 0, 0, 0, "broker port (required)"},
    {"cafile", &opt.cafile, 0, 0, 0, "CA certificate; turns TLS on"},
    {"cert", &opt.cert, 0, 0, 0, "client certificate"},
    {"key", &opt.key, 0, 0, 0, "client key (default: in the --cert file)"},
    {"mode", &opt.mode, 0, 0, 0, "live, offline, fill, drain or idle (live)"},
    {"prefix", &opt.prefix, 0, 0, 0, "first part of topics and client ids (load)"},
    {"share", &opt.share, 0, 0, 0, "subscribe as this shared-subscription group"},
    {"mqtt", 0, &opt.mqtt, 4, 5, "protocol level: 4 is 3.1.1, or 5 (4)"},
    {"pubs", 0, &opt.pubs, 1, 99999, "publishers (1)"},
    {"subs", 0, &opt.subs, 1, 99999, "subscribers (1)"},
    {"count", 0, &opt.count, 1, 2000000000, "messages, over all publishers (100000)"},
    {"size", 0, &opt.size, MIN_SIZE, 1 << 24, "payload bytes (128)"},
    {"qos", 0, &opt.qos, 0, 1, "0 or 1 (0; always 1 in offline, fill and drain)"},
    {"window", 0, &opt.window, 1, 65535, "unacknowledged messages per publisher (64)"},
    {"e2e-window", 0, &opt.e2e_window, 0, 2000000000,
     "lead over the slowest subscriber; 0 is no limit (1000 at QoS 0, else 0)"},
    {"topics", 0, &opt.topics, 1, 100000000, "distinct topics (1)"},
    {"rate", 0, &opt.rate, 0, 1000000, "pace to this many msg/s and report latency"},
    {"persistent", 0, &opt.persistent, 1, 1, "subscriber sessions outlive the connection"},
    {"own-topics", 0, &opt.own_topics, 1, 1, "a topic for each subscriber, who takes only that"},
    {"unbatched", 0, &opt.unbatched, 1, 1, "one TLS record per publish"},
    {"conns", 0, &opt.conns, 1, 1000000, "connections in idle mode (1000)"},
    {"hold", 0, &opt.hold, 0, 60000, "seconds to hold idle connections (1)"},
    {"broker-pid", 0, &opt.broker_pid, 1, INT32_MAX, "report this process's CPU and RSS"},
    {"timeout", 0, &opt.timeout, 1, 60000, "seconds for the whole run (60)"},
    {"stall", 0, &opt.stall, 1, 60000, "give up after this many silent seconds (10)"},
};
enum { SPEC_COUNT = sizeof specs / sizeof *specs };

/* ---- State ---- */

typedef struct { uint8_t *data; size_t len, cap; } Buffer;
typedef enum { PUBLISHER, SUBSCRIBER, IDLER } Role;
typedef enum { CLOSED, HANDSHAKE, AWAIT_CONNACK, AWAIT_SUBACK, READY } State;

typedef struct {
    Role role;
    State state;
    long index;
    int fd;
    SSL *ssl;
    bool clean, subscribe, watching_output;
    Buffer in, out;
    long sent, acked, window; /* publisher */
    uint8_t *payload;
    long received;            /* subscriber */
    uint8_t *seen;            /* one bit per message */
    uint32_t *next_seq;       /* per publisher */
} Client;

static Client *pubs, *subs;
static SSL_CTX *tls;
static struct addrinfo *address;
static int epoll_fd;
static int64_t deadline, last_input, *latencies;
static long ready, sent, acked, received, expected, duplicated, out_of_order, foreign;
static const char *gave_up; /* "timeout" or "stalled" */

/* ---- Utilities ---- */

static int64_t clock_ns(clockid_t clock) {
    struct timespec t = {0};
    clock_gettime(clock, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static int64_t now(void) { return clock_ns(CLOCK_MONOTONIC); }

static Buffer report;

static void put(Buffer *b, const void *data, size_t n);

/* Adds fields to the JSON line printed at exit. */
__attribute__((format(printf, 1, 2))) static void field(const char *format, ...) {
    char text[512];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    put(&report, text, strlen(text));
    put(&report, ",", 1);
}

static _Noreturn void finish(int status, const char *result) {
    printf("{%.*s\"sent\":%ld,\"acked\":%ld,\"received\":%ld,\"result\":\"%s\"}\n",
           (int)report.len, report.len ? (char *)report.data : "", sent, acked, received, result);
    exit(status);
}

__attribute__((format(printf, 1, 2))) static _Noreturn void fail(const char *format, ...) {
    char text[256] = "error: ";
    va_list args;
    va_start(args, format);
    vsnprintf(text + 7, sizeof text - 7, format, args);
    va_end(args);
    ERR_print_errors_fp(stderr);
    finish(EXIT_ERROR, text);
}

static void *zeroed(size_t count, size_t size) {
    void *p = calloc(count, size);
    if (!p) fail("out of memory");
    return p;
}

static void put(Buffer *b, const void *data, size_t n) {
    if (!n) return;
    if (b->len + n > b->cap) {
        b->cap = 2 * (b->len + n);
        if (!(b->data = realloc(b->data, b->cap))) abort();
    }
    memcpy(b->data + b->len, data, n);
    b->len += n;
}

static void consume(Buffer *b, size_t n) {
    b->len -= n;
    if (b->len) memmove(b->data, b->data + n, b->len);
}

static void write_digits(uint8_t *at, int width, uint64_t value) {
    memset(at, ' ', width);
    do at[--width] = '0' + value % 10; while ((value /= 10) && width);
}

static uint64_t read_digits(const uint8_t *at, int width) {
    uint64_t value = 0;
    while (width--) value = value * 10 + (*at++ & 15); /* a space counts as 0 */
    return value;
}

/* ---- MQTT encoding ---- */

static void put8(Buffer *b, uint8_t v) { put(b, &v, 1); }
static void put16(Buffer *b, unsigned v) { put(b, (uint8_t[]){v >> 8, v}, 2); }
static void put_string(Buffer *b, const char *s, size_t n) { put16(b, n); put(b, s, n); }

static void put_header(Buffer *b, int type, int flags, size_t length) {
    put8(b, type << 4 | flags);
    do put8(b, (length & 127) | (length > 127 ? 128 : 0)); while (length >>= 7);
}

/* Reads a variable byte integer; false if it is not all there yet. */
static bool get_varint(const uint8_t **p, const uint8_t *end, size_t *value) {
    *value = 0;
    for (int shift = 0; *p < end; shift += 7) {
        if (shift > 21) fail("malformed length");
        *value |= (size_t)(**p & 127) << shift;
        if (*(*p)++ < 128) return true;
    }
    return false;
}

/* Steps over an MQTT 5 property length and returns where the properties end. */
static const uint8_t *properties_end(const uint8_t **p, const uint8_t *end) {
    size_t n = 0;
    if (opt.mqtt == 5 && !get_varint(p, end, &n)) fail("malformed packet");
    if (*p + n > end) fail("malformed packet");
    return *p + n;
}

static void queue_connect(Client *c) {
    char id[MAX_NAME + 32];
    int n = sprintf(id, "%s%c%ld", opt.prefix, "psi"[c->role], c->index);
    bool keep = c->role == SUBSCRIBER && opt.persistent;
    size_t properties = opt.mqtt == 4 ? 0 : keep ? 6 : 1;
    put_header(&c->out, CONNECT, 0, 12 + properties + n);
    put_string(&c->out, "MQTT", 4);
    put8(&c->out, opt.mqtt);
    put8(&c->out, c->clean ? 2 : 0);
    put16(&c->out, 65535); /* keep alive: longer than any run, so no pings */
    if (properties) put(&c->out, keep ? "\5\x11\0\1\x51\x80" : "", properties); /* expiry: a day */
    put_string(&c->out, id, n);
}

static void queue_subscribe(Client *c) {
    char filter[2 * MAX_NAME + 16];
    int n = opt.share ? sprintf(filter, "$share/%s/%s/+", opt.share, opt.prefix)
            : opt.own_topics ? sprintf(filter, "%s/%ld", opt.prefix, c->index)
                             : sprintf(filter, "%s/+", opt.prefix);
    put_header(&c->out, SUBSCRIBE, 2, 5 + (opt.mqtt == 5) + n);
    put16(&c->out, 1);
    if (opt.mqtt == 5) put8(&c->out, 0);
    put_string(&c->out, filter, n);
    put8(&c->out, opt.qos);
}

/* Message number m is sequence number m / pubs of publisher m % pubs. */
static long next_message(const Client *c) { return c->sent * opt.pubs + c->index; }

static void queue_publish(Client *c) {
    static char topic[MAX_NAME + 32];
    static long topic_number = -1, topic_len;
    if (topic_number != next_message(c) % opt.topics) {
        topic_number = next_message(c) % opt.topics;
        topic_len = sprintf(topic, "%s/%ld", opt.prefix, topic_number);
    }
    write_digits(c->payload + SEQ_AT, SEQ_LEN, c->sent);
    write_digits(c->payload + T_AT, T_LEN, now() % 10000000000000000LL);
    put_header(&c->out, PUBLISH, opt.qos << 1,
               2 + topic_len + 2 * opt.qos + (opt.mqtt == 5) + opt.size);
    put_string(&c->out, topic, topic_len);
    if (opt.qos) put16(&c->out, c->sent % 65535 + 1);
    if (opt.mqtt == 5) put8(&c->out, 0);
    put(&c->out, c->payload, opt.size);
    c->sent++;
    sent++;
}

/* ---- Incoming packets ---- */

static void set_ready(Client *c) {
    c->state = READY;
    ready++;
}

/* Size of the value of the CONNACK property `id` that starts at p. */
static size_t property_size(int id, const uint8_t *p, const uint8_t *end) {
    if (id == 0x11 || id == 0x27) return 4;
    if (id == 0x13 || id == 0x21 || id == 0x22) return 2;
    if (id == 0x24 || id == 0x25 || (id >= 0x28 && id <= 0x2A)) return 1;
    if (end - p < 2) fail("malformed CONNACK");
    size_t n = 2 + (p[0] << 8 | p[1]);
    return id == 0x26 ? n + property_size(0, p + n, end) : n; /* a pair, or one string */
}

static void on_connack(Client *c, const uint8_t *p, const uint8_t *end) {
    if (p[1]) fail("connection refused with code %d", p[1]);
    p += 2;
    for (end = properties_end(&p, end); p < end;) {
        int id = *p++;
        size_t n = property_size(id, p, end);
        if (p + n > end) fail("malformed CONNACK");
        if (id == 0x21 && (p[0] << 8 | p[1]) < c->window) /* Receive Maximum */
            c->window = p[0] << 8 | p[1];
        p += n;
    }
    if (c->subscribe) {
        queue_subscribe(c);
        c->state = AWAIT_SUBACK;
    } else {
        set_ready(c);
    }
}

static void check_delivery(Client *c, const uint8_t *payload, long size) {
    if (c->role != SUBSCRIBER || size != opt.size) { foreign++; return; }
    uint64_t pub = read_digits(payload + ID_AT, ID_LEN);
    uint64_t seq = read_digits(payload + SEQ_AT, SEQ_LEN);
    uint64_t m = seq * opt.pubs + pub;
    if (pub >= (uint64_t)opt.pubs || m >= (uint64_t)opt.count ||
        (opt.own_topics && (long)m % opt.subs != c->index) ||
        memcmp(payload + T_AT + T_LEN, pubs[pub].payload + T_AT + T_LEN, size - T_AT - T_LEN)) {
        foreign++;
        return;
    }
    if (c->seen[m / 8] & 1 << m % 8) { duplicated++; return; }
    c->seen[m / 8] |= 1 << m % 8;
    if (seq < c->next_seq[pub]) out_of_order++;
    else c->next_seq[pub] = seq + 1;
    if (latencies)
        latencies[received] = now() % 10000000000000000LL - read_digits(payload + T_AT, T_LEN);
    c->received++;
    received++;
}

static void on_publish(Client *c, int qos, const uint8_t *p, const uint8_t *end) {
    p += 2 + (p[0] << 8 | p[1]);
    if (qos > 1 || p + 2 * qos > end) fail("malformed PUBLISH");
    if (qos) {
        put(&c->out, (uint8_t[]){PUBACK << 4, 2, p[0], p[1]}, 4);
        p += 2;
    }
    p = properties_end(&p, end);
    check_delivery(c, p, end - p);
}

static void on_packet(Client *c, int first_byte, const uint8_t *p, const uint8_t *end) {
    int type = first_byte >> 4;
    if (type == DISCONNECT) fail("broker sent DISCONNECT with code %d", p < end ? *p : 0);
    if (end - p < 2) fail("short packet of type %d", type);
    switch (type) {
    case CONNACK: on_connack(c, p, end); break;
    case PUBLISH: on_publish(c, first_byte >> 1 & 3, p, end); break;
    case PUBACK:
        if (end - p > 2 && p[2] >= 0x80) fail("publish refused with code %d", p[2]);
        c->acked++;
        acked++;
        break;
    case SUBACK:
        if (end[-1] != opt.qos) fail("subscription answered with code %d", end[-1]);
        set_ready(c);
        break;
    default: fail("unexpected packet of type %d", type);
    }
}

/* Handles the whole packets in data and returns how many bytes they took. */
static size_t parse(Client *c, const uint8_t *data, size_t len) {
    const uint8_t *packet = data, *end = data + len;
    while (packet < end) {
        const uint8_t *body = packet + 1;
        size_t n;
        if (!get_varint(&body, end, &n) || n > (size_t)(end - body)) break;
        on_packet(c, *packet, body, body + n);
        packet = body + n;
    }
    return packet - data;
}

/* ---- Connections ---- */

static void watch(Client *c, int operation, bool output) {
    if (operation == EPOLL_CTL_MOD && output == c->watching_output) return;
    struct epoll_event e = {EPOLLIN | (output ? EPOLLOUT : 0), {.ptr = c}};
    if (epoll_ctl(epoll_fd, operation, c->fd, &e)) fail("epoll_ctl: %s", strerror(errno));
    c->watching_output = output;
}

/* Turns an I/O result into a byte count; 0 means that it would block. */
static size_t io_result(Client *c, long n) {
    if (n > 0) return n;
    int e = c->ssl ? SSL_get_error(c->ssl, n) : 0;
    if (c->ssl ? e == SSL_ERROR_WANT_READ || e == SSL_ERROR_WANT_WRITE : n && errno == EAGAIN)
        return 0;
    fail(c->state == READY ? "connection lost" : "could not connect");
}

static void flush(Client *c) {
    size_t done = 0, n = 1;
    while (n && done < c->out.len) {
        const uint8_t *p = c->out.data + done;
        size_t left = c->out.len - done;
        done += n = io_result(c, c->ssl ? SSL_write(c->ssl, p, left) : write(c->fd, p, left));
    }
    consume(&c->out, done);
    watch(c, EPOLL_CTL_MOD, c->out.len);
}

static void receive(Client *c) {
    static uint8_t data[READ_BYTES];
    do {
        size_t n = io_result(c, c->ssl ? SSL_read(c->ssl, data, sizeof data)
                                       : read(c->fd, data, sizeof data));
        if (!n) return;
        if (c->in.len) {
            put(&c->in, data, n);
            consume(&c->in, parse(c, c->in.data, c->in.len));
        } else {
            size_t used = parse(c, data, n);
            put(&c->in, data + used, n - used);
        }
    } while (c->ssl && SSL_has_pending(c->ssl));
}

static void on_event(Client *c, uint32_t events) {
    if (c->state == HANDSHAKE) {
        if (c->ssl && !io_result(c, SSL_connect(c->ssl))) {
            watch(c, EPOLL_CTL_MOD, SSL_want_write(c->ssl));
            return;
        }
        queue_connect(c);
        c->state = AWAIT_CONNACK;
    } else if (events & ~EPOLLOUT) {
        receive(c);
    }
    flush(c);
}

/* Handles one round of events; false once the run has timed out or stalled. */
static bool poll_once(int wait_ms) {
    struct epoll_event events[256];
    int n = epoll_wait(epoll_fd, events, 256, wait_ms);
    for (int i = 0; i < n; i++)
        if (events[i].data.ptr) on_event(events[i].data.ptr, events[i].events);
    int64_t t = now();
    if (n > 0) last_input = t;
    if (t > deadline) gave_up = "timeout";
    else if (t - last_input > opt.stall * 1000000000LL) gave_up = "stalled";
    return !gave_up;
}

static void open_client(Client *c) {
    c->fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (c->fd < 0) fail("socket: %s", strerror(errno));
    setsockopt(c->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (connect(c->fd, address->ai_addr, address->ai_addrlen) && errno != EINPROGRESS)
        fail("connect: %s", strerror(errno));
    if (tls && (!(c->ssl = SSL_new(tls)) || !SSL_set_fd(c->ssl, c->fd))) fail("TLS setup");
    c->state = HANDSHAKE;
    c->window = opt.window;
    watch(c, EPOLL_CTL_ADD, true);
}

static void open_all(Client *clients, long n, bool clean, bool subscribe) {
    long opened = 0;
    for (ready = 0; ready < n;) {
        for (; opened < n && opened - ready < PARALLEL_CONNECTS; opened++) {
            clients[opened].clean = clean;
            clients[opened].subscribe = subscribe;
            open_client(&clients[opened]);
        }
        if (!poll_once(100)) {
            field("\"connected\":%ld", ready);
            finish(EXIT_UNDELIVERED, gave_up);
        }
    }
}

/* Sends DISCONNECT, then waits briefly for the broker to close its side, so
 * that it has seen every acknowledgement and knows the clients are gone. */
static void close_all(Client *clients, long n) {
    for (Client *c = clients; c < clients + n; c++) {
        put_header(&c->out, DISCONNECT, 0, 0);
        flush(c);
    }
    int64_t limit = now() + 2000000000LL;
    for (Client *c = clients; c < clients + n; c++) {
        char discard[4096];
        ssize_t got;
        if (c->ssl) SSL_shutdown(c->ssl);
        while (now() < limit && (got = read(c->fd, discard, sizeof discard))) {
            if (got < 0 && errno != EAGAIN) break;
            if (got < 0) usleep(200);
        }
        SSL_free(c->ssl);
        close(c->fd);
        c->ssl = NULL;
        c->state = CLOSED;
        c->in.len = c->out.len = 0;
    }
    last_input = now();
}

static Client *new_clients(Role role, long n) {
    Client *clients = zeroed(n, sizeof *clients);
    for (long i = 0; i < n; i++) {
        Client *c = &clients[i];
        c->role = role;
        c->index = i;
        if (role == PUBLISHER) {
            c->payload = memset(zeroed(opt.size, 1), 'x', opt.size);
            int head = sprintf((char *)c->payload, HEAD, i, 0, 0);
            c->payload[head] = 'x';
            memcpy(c->payload + opt.size - 2, "\"}", 2);
        } else if (role == SUBSCRIBER) {
            c->seen = (opt.share || opt.own_topics) && i ? clients[0].seen : zeroed(opt.count / 8 + 1, 1);
            c->next_seq = zeroed(opt.pubs, sizeof *c->next_seq);
        }
    }
    return clients;
}

/* ---- Measurement ---- */

typedef struct { int64_t wall, own_cpu, broker_cpu; } Sample;

static Sample sample(void) {
    clockid_t broker;
    if (opt.broker_pid && clock_getcpuclockid(opt.broker_pid, &broker)) fail("no such broker pid");
    return (Sample){now(), clock_ns(CLOCK_PROCESS_CPUTIME_ID),
                    opt.broker_pid ? clock_ns(broker) : 0};
}

static long broker_rss_kb(void) {
    char path[64];
    long pages = 0;
    sprintf(path, "/proc/%ld/statm", opt.broker_pid);
    FILE *f = fopen(path, "r");
    if (!f || fscanf(f, "%*d %ld", &pages) != 1) fail("cannot read the broker's RSS");
    fclose(f);
    return pages * (sysconf(_SC_PAGESIZE) / 1024);
}

/* Reports a phase that began at `start` and handled `units` messages or connections. */
static void report_phase(const char *name, Sample start, long units) {
    Sample end = sample();
    double wall = end.wall - start.wall, cpu = end.broker_cpu - start.broker_cpu;
    field("\"%sseconds\":%.3f,\"%sper_s\":%.1f,\"%sloadgen_busy\":%.2f", name, wall / 1e9,
          name, units * 1e9 / wall, name, (end.own_cpu - start.own_cpu) / wall);
    if (opt.broker_pid)
        field("\"%sbroker_cpu_us\":%.3f,\"%sbroker_busy\":%.2f,\"%sbroker_rss_kb\":%ld", name,
              units ? cpu / 1e3 / units : 0, name, cpu / wall, name, broker_rss_kb());
}

static int compare_int64(const void *a, const void *b) {
    int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x > y) - (x < y);
}

static void report_deliveries(void) {
    if (latencies && received) {
        qsort(latencies, received, sizeof *latencies, compare_int64);
        field("\"p50_us\":%.1f,\"p99_us\":%.1f,\"max_us\":%.1f", latencies[received / 2] / 1e3,
              latencies[received * 99 / 100] / 1e3, latencies[received - 1] / 1e3);
    }
    field("\"lost\":%ld,\"duplicated\":%ld,\"out_of_order\":%ld,\"foreign\":%ld",
          expected - received, duplicated, out_of_order, foreign);
}

/* ---- Phases ---- */

/* How many messages may have been sent by now, given the pace and the slowest subscriber. */
static long send_limit(int64_t start, bool online) {
    long limit = opt.count;
    if (opt.rate) {
        long due = (now() - start) / 1e9 * opt.rate + 0.5;
        if (due < limit) limit = due;
    }
    if (online && opt.e2e_window) {
        long slowest = received;
        for (long i = 0; !opt.share && !opt.own_topics && i < opt.subs; i++)
            if (subs[i].received < slowest) slowest = subs[i].received;
        if (slowest + opt.e2e_window < limit) limit = slowest + opt.e2e_window;
    }
    return limit;
}

static bool can_publish(const Client *c) {
    return next_message(c) < opt.count && (!opt.qos || c->sent - c->acked < c->window);
}

static void cork(Client *c, int on) { setsockopt(c->fd, IPPROTO_TCP, TCP_CORK, &on, sizeof on); }

/* Gives each publisher in turn one burst; true if anything was sent. */
static bool publish_round(long limit) {
    static long turn;
    long before = sent, burst = BATCH_BYTES / (opt.size + 32) + 1;
    /* Small records share TCP segments, or the kernel's send path would be the limit. */
    bool corked = opt.unbatched && !opt.rate;
    for (long i = 0; i < opt.pubs && sent < limit; i++) {
        Client *c = &pubs[turn++ % opt.pubs];
        if (c->out.len || !can_publish(c)) continue;
        if (corked) cork(c, 1);
        for (long n = 0; n < burst && sent < limit && can_publish(c); n++) {
            queue_publish(c);
            if (opt.unbatched) flush(c);
            if (opt.unbatched && c->out.len) break; /* the socket is full */
        }
        flush(c);
        if (corked) cork(c, 0);
    }
    return sent > before;
}

/* Wakes the event loop whenever a paced message is due. */
static int start_pacer(void) {
    int fd = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK);
    long ns = 1000000000L / opt.rate;
    struct timespec step = {ns / 1000000000L, ns % 1000000000L};
    if (fd < 0 || timerfd_settime(fd, 0, &(struct itimerspec){step, step}, NULL) ||
        epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {0}}))
        fail("timer: %s", strerror(errno));
    return fd;
}

/* Publishes everything; waits for the acknowledgements and, if online, the deliveries. */
static void publish_all(const char *phase, bool online) {
    open_all(pubs, opt.pubs, true, false);
    Sample start = sample();
    int pacer = opt.rate ? start_pacer() : -1;
    while (sent < opt.count || (opt.qos && acked < sent) || (online && received < expected)) {
        uint64_t ticks;
        if (pacer >= 0 && read(pacer, &ticks, sizeof ticks) < 0 && errno != EAGAIN) fail("timer");
        bool progress = publish_round(send_limit(start.wall, online));
        if (pacer >= 0 && sent == opt.count) {
            close(pacer);
            pacer = -1;
        }
        if (!poll_once(progress ? 0 : 100)) break;
    }
    report_phase(phase, start, online ? received : acked);
    if (!gave_up) close_all(pubs, opt.pubs);
}

/* Connects the subscribers, first discarding any session left by an earlier run. */
static void subscribe_all(void) {
    if (opt.persistent) {
        open_all(subs, opt.subs, true, false);
        close_all(subs, opt.subs);
    }
    open_all(subs, opt.subs, !opt.persistent, true);
}

static void run_live(void) {
    if (opt.rate) latencies = zeroed(expected, sizeof *latencies);
    subscribe_all();
    publish_all("", true);
    report_deliveries();
    if (!gave_up) close_all(subs, opt.subs);
}

static void run_fill(void) {
    subscribe_all();
    close_all(subs, opt.subs);
    publish_all("fill_", false);
}

static void run_drain(void) {
    Sample start = sample();
    open_all(subs, opt.subs, false, false);
    while (received < expected && poll_once(100)) continue;
    report_phase("drain_", start, received);
    report_deliveries();
    if (!gave_up) close_all(subs, opt.subs);
}

static void run_offline(void) {
    run_fill();
    if (!gave_up) run_drain();
}

static void run_idle(void) {
    Client *clients = new_clients(IDLER, opt.conns);
    long rss_before = opt.broker_pid ? broker_rss_kb() : 0;
    Sample start = sample();
    open_all(clients, opt.conns, true, false);
    report_phase("connect_", start, opt.conns);
    int64_t until = now() + opt.hold * 1000000000LL;
    while ((last_input = now()) < until && poll_once(100)) continue;
    field("\"connected\":%ld", ready);
    if (opt.broker_pid)
        field("\"broker_kb_per_conn\":%.1f", (double)(broker_rss_kb() - rss_before) / opt.conns);
    close_all(clients, opt.conns);
}

/* ---- Setup ---- */

static _Noreturn void usage(int status) {
    FILE *to = status ? stderr : stdout;
    fputs("usage: mqttload --port PORT [options]\n", to);
    for (int i = 0; i < SPEC_COUNT; i++) fprintf(to, "  --%-11s %s\n", specs[i].name, specs[i].help);
    exit(status);
}

static bool is_flag(int i) { return specs[i].number && specs[i].min == specs[i].max; }

static void parse_options(int argc, char **argv) {
    struct option table[SPEC_COUNT + 2] = {[SPEC_COUNT] = {"help", no_argument, NULL, 'h'}};
    for (int i = 0; i < SPEC_COUNT; i++)
        table[i] = (struct option){specs[i].name, !is_flag(i), NULL, 0};
    for (int i, key; (key = getopt_long(argc, argv, "h", table, &i)) != -1;) {
        if (key) usage(key == 'h' ? 0 : EXIT_ERROR);
        if (specs[i].text) {
            *specs[i].text = optarg;
        } else if (is_flag(i)) {
            *specs[i].number = 1;
        } else {
            char *end;
            long v = *specs[i].number = strtol(optarg, &end, 10);
            if (*end || end == optarg || v < specs[i].min || v > specs[i].max)
                fail("--%s must be from %ld to %ld", specs[i].name, specs[i].min, specs[i].max);
        }
    }
    if (!opt.port || optind < argc) usage(EXIT_ERROR);
    if (opt.cert && !opt.cafile) fail("--cert needs --cafile");
    if (strlen(opt.prefix) > MAX_NAME || (opt.share && strlen(opt.share) > MAX_NAME))
        fail("--prefix or --share is too long");
    if (strcmp(opt.mode, "live") && strcmp(opt.mode, "idle")) opt.qos = opt.persistent = 1;
    if (opt.e2e_window < 0) opt.e2e_window = opt.qos ? 0 : 1000;
    if (opt.rate) opt.unbatched = 1;
    if (opt.own_topics) opt.topics = opt.subs;
}

static void setup_tls(void) {
    if (!(tls = SSL_CTX_new(TLS_client_method())) ||
        !SSL_CTX_load_verify_locations(tls, opt.cafile, NULL))
        fail("cannot load --cafile");
    if (opt.cert && (!SSL_CTX_use_certificate_chain_file(tls, opt.cert) ||
                     !SSL_CTX_use_PrivateKey_file(tls, opt.key ? opt.key : opt.cert, SSL_FILETYPE_PEM)))
        fail("cannot load --cert or --key");
    X509_VERIFY_PARAM *check = SSL_CTX_get0_param(tls);
    if (!X509_VERIFY_PARAM_set1_ip_asc(check, opt.host))
        X509_VERIFY_PARAM_set1_host(check, opt.host, 0);
    SSL_CTX_set_verify(tls, SSL_VERIFY_PEER, NULL);
    SSL_CTX_set_mode(tls, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                              SSL_MODE_NO_AUTO_CHAIN);
    SSL_CTX_set_read_ahead(tls, 1); /* many small records per system call */
}

int main(int argc, char **argv) {
    static const struct { const char *name; void (*run)(void); } modes[] = {
        {"live", run_live}, {"offline", run_offline}, {"fill", run_fill},
        {"drain", run_drain}, {"idle", run_idle}, {NULL, NULL},
    };
    parse_options(argc, argv);
    int m = 0;
    while (modes[m].name && strcmp(modes[m].name, opt.mode)) m++;
    if (!modes[m].name) usage(EXIT_ERROR);

    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files)) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    signal(SIGPIPE, SIG_IGN);
    int e = getaddrinfo(opt.host, opt.port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &address);
    if (e) fail("address: %s", gai_strerror(e));
    if (opt.cafile) setup_tls();
    if ((epoll_fd = epoll_create1(0)) < 0) fail("epoll: %s", strerror(errno));

    pubs = new_clients(PUBLISHER, opt.pubs);
    subs = new_clients(SUBSCRIBER, opt.subs);
    expected = opt.share || opt.own_topics ? opt.count : opt.count * opt.subs;
    last_input = now();
    deadline = last_input + opt.timeout * 1000000000LL;
    field("\"mode\":\"%s\"", opt.mode);
    modes[m].run();
    finish(gave_up ? EXIT_UNDELIVERED : 0, gave_up ? gave_up : "ok");
}
