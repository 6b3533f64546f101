/* AMQP 1.0 for amqpload.c, which includes this file. A connection has one session with one link,
 * and a message is one frame. Delivery n has the id n, and is what amqpload calls tag n + 1.
 */
enum { P_OPEN = 0x10, P_BEGIN, P_ATTACH, P_FLOW, P_TRANSFER, P_DISPOSITION, P_DETACH, P_END };
enum { P_CLOSE = 0x18, ERROR = 0x1d, ACCEPTED = 0x24, SOURCE = 0x28, TARGET };
enum { SASL_MECHANISMS = 0x40, SASL_INIT, SASL_OUTCOME = 0x44 };
enum { S_HEADER = 0x70, S_PROPERTIES = 0x73, S_APPLICATION, S_DATA };
enum { T_NULL = 0x40, T_TRUE, T_FALSE, T_LIST = 0xc0, T_MAP, SESSION_WINDOW = 1 << 30 };

/* ---- Encoding ---- */

/* A described list or map of under 256 bytes, which `end_compound` completes. */
static size_t begin_compound(Buffer *b, int descriptor, int type, int count) {
    put_int(b, 0x005300 | descriptor, 3);
    put_int(b, type << 16 | count, 3);
    return b->end - 2;
}

static void end_compound(Buffer *b, size_t size_at) {
    if (b->end - size_at > 256) fail("a name is too long");
    b->data[size_at] = b->end - size_at - 1;
}

static void put_uint(Buffer *b, u32 value) { put_int(b, 0x70ull << 32 | value, 5); }

static void put_nulls(Buffer *b, int count) {
    while (count--) put_int(b, T_NULL, 1);
}

static void put_text(Buffer *b, const char *text) {
    put_int(b, 0xa1, 1);
    put_string(b, text, 1);
}

static size_t begin_performative(Buffer *b, int descriptor, int count) {
    put_int(b, descriptor == SASL_INIT ? 0x02010000 : 0x02000000, 8);
    return begin_compound(b, descriptor, T_LIST, count);
}

/* `list` is what `begin_performative` returned, 12 bytes into the frame. */
static void store_frame_size(Buffer *b, size_t list) {
    store(b->data + list - 12, b->end - list + 12, 4);
}

static void end_performative(Buffer *b, size_t list) {
    end_compound(b, list);
    store_frame_size(b, list);
}

static void put_transfer(Connection *c, const Stamp *s, u64 dice) {
    Buffer *b = &c->out;
    size_t transfer = begin_performative(b, P_TRANSFER, 5);
    put_int(b, 0x43, 1); /* the handle */
    put_uint(b, c->next);
    put_int(b, 0xa004ull << 32 | (u32)c->next, 6); /* the tag */
    put_int(b, 0x43 << 8 | T_FALSE, 2);            /* the format, and not settled */
    end_compound(b, transfer);

    size_t section = begin_compound(b, S_HEADER, T_LIST, 1);
    put_int(b, opt.transient ? T_FALSE : T_TRUE, 1);
    end_compound(b, section);
    if (opt.vary) {
        section = begin_compound(b, S_PROPERTIES, T_LIST, 10);
        put_text(b, message_id(s));
        put_nulls(b, 8);
        put_int(b, 0x83, 1);
        put_int(b, creation_time(dice) * 1000, 8);
        end_compound(b, section);
        section = begin_compound(b, S_APPLICATION, T_MAP, 2);
        put_text(b, "trace");
        put_text(b, trace_header(dice));
        end_compound(b, section);
    }
    put_int(b, (0x005300ull | S_DATA) << 40 | 0xb0ull << 32 | s->size, 8);
    put(b, s, sizeof *s);
    put(b, filler(s) + sizeof *s, s->size - sizeof *s);
    store_frame_size(b, transfer);
}

/* Give the broker credit for a whole prefetch beyond what has arrived. */
static void put_flow(Connection *c) {
    size_t flow = begin_performative(&c->out, P_FLOW, 7);
    u32 fields[] = {c->first_frame + c->tag, SESSION_WINDOW, 0, SESSION_WINDOW, 0,
                    c->first_count + c->tag, opt.prefetch};
    for (int i = 0; i < 7; i++) put_uint(&c->out, fields[i]);
    end_performative(&c->out, flow);
}

static void put_acceptance(Connection *c, u64 tag) {
    Buffer *b = &c->out;
    size_t disposition = begin_performative(b, P_DISPOSITION, 5);
    put_int(b, T_TRUE, 1);
    put_uint(b, tag - c->unacked);
    put_uint(b, tag - 1);
    put_int(b, T_TRUE, 1);
    put_int(b, (0x005300 | ACCEPTED) << 8 | 0x45, 4);
    end_performative(b, disposition);
    if (!c->closing) put_flow(c);
}

/* ---- Decoding ---- */

/* A scalar's bytes, or a compound's items. A described value has its descriptor's code. */
typedef struct { int type, descriptor; u64 count; Buffer content; } Value;

static Value take_value(Buffer *b) {
    Value v = {.type = take_int(b, 1)};
    if (!v.type) {
        Value descriptor = take_value(b);
        v = take_value(b);
        v.descriptor = take_int(&descriptor.content, descriptor.content.end);
        return v;
    }
    int kind = v.type >> 4, prefix = kind & 1 ? 4 : 1;
    if (kind < 4) fail("%#x is no type", v.type);
    size_t size = kind >= 0xa ? take_int(b, prefix) : (1u << (kind - 4)) >> 1;
    v.content = (Buffer){.data = (u8 *)take(b, size), .end = size};
    if (kind >= 0xc) v.count = take_int(&v.content, prefix);
    return v;
}

static void take_fields(Value list, Value *fields, u64 count) {
    for (u64 i = 0; i < count; i++)
        fields[i] = i < list.count ? take_value(&list.content) : (Value){.type = T_NULL};
}

static u64 number_of(Value v) { return v.type == T_TRUE ? 1 : take_int(&v.content, v.content.end); }

static void on_transfer(Connection *c, const Value *fields, Buffer *payload, u64 time) {
    if (number_of(fields[1]) != (u32)c->tag++) fail("a delivery id is out of order");
    if (number_of(fields[5])) fail("a message came in several frames");
    c->body.end = c->message_id[0] = 0;
    while (payload->start < payload->end) {
        Value section = take_value(payload), id;
        if (section.descriptor == S_DATA) put(&c->body, section.content.data, section.content.end);
        if (section.descriptor != S_PROPERTIES) continue;
        take_fields(section, &id, 1);
        size_t size = MIN(id.content.end, sizeof c->message_id - 1);
        if (size) memcpy(c->message_id, id.content.data, size);
        c->message_id[size] = 0;
    }
    c->body_size = c->body.end;
    on_message(c, time);
}

static void on_performative(Connection *c, Buffer *frame, u64 time) {
    Value body = take_value(frame), f[10];
    take_fields(body, f, 10);
    u32 kind = body.descriptor;
    if (kind == P_TRANSFER && !c->publisher) {
        if (!c->closing) on_transfer(c, f, frame, time);
    } else if (kind == P_DISPOSITION && c->publisher) {
        u64 first = number_of(f[1]), last = f[2].type == T_NULL ? first : number_of(f[2]);
        if (f[4].descriptor != ACCEPTED) fail("delivery %" PRIu64 " was not accepted", first);
        for (u64 id = first; id <= last; id++) on_confirm(c, id + 1, false, time);
    } else if (kind == P_FLOW) {
        c->window_end = number_of(f[0]) + number_of(f[1]);
        if (f[4].type != T_NULL) c->credit_end = number_of(f[5]) + number_of(f[6]);
    } else if (kind == c->awaited) {
        c->awaited = 0;
        if (kind == SASL_OUTCOME && number_of(f[0])) fail("the login was refused");
        if (kind == P_BEGIN) c->first_frame = number_of(f[1]), c->window_end = number_of(f[2]);
        if (kind == P_ATTACH) c->first_count = number_of(f[9]);
    } else {
        Value cause[2] = {0}, error = f[kind == P_DETACH ? 2 : 0];
        if (error.descriptor == ERROR) take_fields(error, cause, 2);
        fail("unexpected performative %#x %.*s", kind, (int)cause[1].content.end,
             cause[1].content.end ? (char *)cause[1].content.data : "");
    }
}

/* Handle the next frame, or protocol header. Returns false if it has not arrived in full. */
static bool take_amqp10_frame(Connection *c, u64 time) {
    Buffer peek = c->in;
    bool is_header = !memcmp(peek.data + peek.start, "AMQP", 4);
    size_t size = take_int(&peek, 4), offset = 4 * take_int(&peek, 1);
    if (is_header) size = offset = 8;
    if (size > FRAME_MAX || offset < 8) fail("a frame's header is malformed");
    if (c->in.end - c->in.start < size) return false;
    Buffer frame = {.data = (u8 *)take(&c->in, size), .end = size};
    take(&frame, offset);
    if (size > offset) on_performative(c, &frame, time);
    return true;
}

/* ---- Requests ---- */

static void perform(Connection *c, size_t list, u32 reply) {
    end_performative(&c->out, list);
    await(c, reply);
}

static void open_amqp10(Connection *c) {
    Buffer *b = &c->out;
    put(b, "AMQP\3\1\0\0", 8);
    await(c, SASL_MECHANISMS);
    size_t list = begin_performative(b, SASL_INIT, 2);
    put(b, "\xa3\5PLAIN\xa0\14\0guest\0guest", 21);
    perform(c, list, SASL_OUTCOME);

    put(b, "AMQP\0\1\0\0", 8);
    list = begin_performative(b, P_OPEN, 3);
    put_text(b, "amqpload");
    put_nulls(b, 1);
    put_uint(b, FRAME_MAX);
    perform(c, list, P_OPEN);

    list = begin_performative(b, P_BEGIN, 4);
    put_nulls(b, 1);
    put_uint(b, 0);
    put_uint(b, SESSION_WINDOW);
    put_uint(b, SESSION_WINDOW);
    perform(c, list, P_BEGIN);
}

static void attach(Connection *c) {
    Buffer *b = &c->out;
    char address[sizeof c->queue + 8];
    snprintf(address, sizeof address, "/queues/%s", c->queue);
    size_t list = begin_performative(b, P_ATTACH, 10);
    put_text(b, "amqpload");
    put_uint(b, 0);
    put_int(b, c->publisher ? T_FALSE : T_TRUE, 1);
    put_int(b, 0x50005000, 4); /* unsettled, and the receiver settles first */
    for (int end = SOURCE; end <= TARGET; end++) {
        bool is_queue = (end == TARGET) == c->publisher;
        size_t terminus = begin_compound(b, end, T_LIST, is_queue);
        if (is_queue) put_text(b, address);
        end_compound(b, terminus);
    }
    put_nulls(b, 2);
    put_uint(b, 0);
    perform(c, list, P_ATTACH);
    if (!c->publisher) put_flow(c);
}

/* Detaching first lets the queue have the last acceptances. */
static void close_amqp10(Connection *c) {
    size_t list = begin_performative(&c->out, P_DETACH, 2);
    put_uint(&c->out, 0);
    put_int(&c->out, T_TRUE, 1);
    perform(c, list, P_DETACH);
    perform(c, begin_performative(&c->out, P_CLOSE, 0), P_CLOSE);
}
