#include "tests/support/async_device.h"

#include "base/error.h"
#include "base/size.h"
#include "tests/support/random.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* No process can map addresses up here. They are never reused, so a stale one is recognised. */
#define FIRST_ADDRESS UINT64_C(0x00de000000000000)

enum {
    ALIGNMENT = 256,
    ALWAYS = 16, /* a stream's eagerness is its chance, out of this, to go on when it need not */
};

typedef struct lane lane;

/* A point in a stream: reached once `position` of its jobs have run. An event is one of these. */
typedef struct {
    lane *stream;
    uint64_t position;
} mark;

typedef struct {
    char *start;
    size_t bytes;
} span;

typedef struct job {
    struct job *next;
    mark after;
    void (*work)(void *context); /* NULL for a wait */
    void *context;               /* a caller's; the device's own work gets the job */
    span uses[4];                /* as the host addresses them */
    bool is_callers, is_invalid;
    adam_task adam;
    accumulate_task accumulate;
    combine_task combine;
} job;

struct lane {
    lane *next;
    job *first, *last;
    uint64_t queued, done;
    unsigned eagerness, wait_kind;
};

/* An allocation, or with no address a pin. */
typedef struct block {
    struct block *next;
    span memory;
    uintptr_t address;
    bool live;
} block;

typedef struct {
    device base;
    async_device_options options;
    async_device_report unread_report;
    pthread_mutex_t lock; /* guards all below; recursive, since running work resolves addresses */
    uint64_t random, used_bytes, operations, live_events, stream_count;
    uintptr_t next_address;
    lane *streams, *default_stream;
    block *blocks;
} async_device;

static void *or_abort(void *memory) {
    if (!memory)
        abort();
    return memory;
}

static void misuse(async_device *self, const char *what) {
    if (self->options.report->misuses++ == 0)
        self->options.report->first_misuse = what;
}

/* ---- Scheduling ---- */

static bool reached(mark point) {
    return !point.stream || point.stream->done >= point.position;
}

static void run_first(lane *stream) {
    job *first = stream->first;
    if (first->work)
        first->work(first->is_callers ? first->context : first);
    stream->first = first->next;
    stream->done++;
    free(first);
}

static void choose_eagerness(async_device *self, lane *stream) {
    static const unsigned choices[] = {0, 0, 0, 1, ALWAYS / 2, ALWAYS, ALWAYS};
    stream->eagerness = choices[random_below(&self->random, LENGTH(choices))];
}

/* Runs a seeded amount of the work that could run but that nothing needs yet. */
static void drift(async_device *self) {
    for (uint64_t turn = 0; turn < 2 * self->stream_count; turn++) {
        lane *stream = self->streams;
        for (uint64_t skip = random_below(&self->random, self->stream_count); skip > 0; skip--)
            stream = stream->next;
        if (random_below(&self->random, 512) == 0)
            choose_eagerness(self, stream);
        while (stream->first && reached(stream->first->after) &&
               random_below(&self->random, ALWAYS) < stream->eagerness)
            run_first(stream);
    }
}

static void run_until(async_device *self, mark point) {
    while (!reached(point)) {
        /* Waits only point back in time, so this chain ends at a job that can run. */
        lane *stream = point.stream;
        while (!reached(stream->first->after))
            stream = stream->first->after.stream;
        run_first(stream);
        drift(self);
    }
}

static mark end_of(lane *stream) {
    return (mark){stream, stream->queued};
}

static void run_all(async_device *self) {
    for (lane *stream = self->streams; stream; stream = stream->next)
        run_until(self, end_of(stream));
}

static async_device *enter(device *base) {
    async_device *self = (async_device *)base;
    pthread_mutex_lock(&self->lock);
    return self;
}

static osp_status leave(async_device *self, osp_status status) {
    drift(self);
    bool nap = random_below(&self->random, 512) == 0; /* lets other threads overtake this one */
    pthread_mutex_unlock(&self->lock);
    if (nap)
        usleep(100);
    return status;
}

/* Counts an operation that can fail, and fails the chosen one. */
static osp_status admit(device *base) {
    async_device *self = enter(base);
    self->options.report->operations++;
    bool fails = ++self->operations == self->options.fail_at;
    if (fails)
        run_all(self);
    return leave(self, fails ? FAIL(OSP_ERROR_DEVICE, "the test device failed") : OSP_OK);
}

static lane *add_stream(async_device *self, unsigned wait_kind) {
    lane *stream = or_abort(malloc(sizeof *stream));
    *stream = (lane){.next = self->streams, .wait_kind = wait_kind};
    choose_eagerness(self, stream);
    self->stream_count++;
    return self->streams = stream;
}

static lane *stream_of(async_device *self, void *handle) {
    return handle ? handle : self->default_stream;
}

static osp_status enqueue(lane *stream, const job *wanted) {
    if (wanted->is_invalid)
        return FAIL(OSP_ERROR_DEVICE, "the test device was given a bad address");
    job *added = or_abort(malloc(sizeof *added));
    *added = *wanted;
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added;
    stream->queued++;
    return OSP_OK;
}

/* ---- Memory ---- */

static void add_block(async_device *self, span memory, uintptr_t address) {
    block *added = or_abort(malloc(sizeof *added));
    *added = (block){self->blocks, memory, address, true};
    self->blocks = added;
}

/* Returns whether the range is live. `found` is set for freed memory too. */
static bool translate(async_device *self, const void *address, size_t bytes, char **found) {
    *found = NULL;
    for (block *each = self->blocks; each && !*found; each = each->next) {
        uintptr_t offset = (uintptr_t)address - each->address;
        if (each->address && offset <= each->memory.bytes && bytes <= each->memory.bytes - offset) {
            *found = each->memory.start + offset;
            if (each->live)
                return true;
        }
    }
    misuse(self, "an access outside a live allocation");
    return false;
}

/* Notes that a job uses a range of device memory, and returns its bytes. */
static void *use(async_device *self, job *user, size_t index, const void *address, size_t bytes) {
    user->uses[index].bytes = bytes;
    user->is_invalid |= !translate(self, address, bytes, &user->uses[index].start);
    return user->uses[index].start;
}

static bool touches(const job *user, span memory) {
    for (const span *used = user->uses; used < user->uses + LENGTH(user->uses); used++)
        if ((uintptr_t)used->start < (uintptr_t)memory.start + memory.bytes &&
            (uintptr_t)memory.start < (uintptr_t)used->start + used->bytes)
            return true;
    return false;
}

/* Ends the live allocation or pin at `handle`, and returns it, if there is one. */
static block *retire(async_device *self, void *handle, size_t bytes, bool is_pin) {
    block *found = self->blocks;
    while (found &&
           !(found->live && found->memory.bytes == bytes &&
             (is_pin ? found->memory.start == handle : found->address == (uintptr_t)handle)))
        found = found->next;
    if (!found) {
        misuse(self, is_pin ? "unpinning what is not pinned" : "freeing what is not allocated");
        return NULL;
    }
    found->live = false;
    for (lane *stream = self->streams; stream; stream = stream->next)
        for (job *each = stream->first; each; each = each->next)
            if (touches(each, found->memory)) {
                misuse(self, is_pin ? "unpinning memory in use" : "freeing memory in use");
                each->work = NULL; /* the test should report this, not crash on it */
            }
    return found;
}

static osp_status available(device *base, uint64_t *bytes) {
    TRY(admit(base));
    async_device *self = enter(base);
    *bytes = self->options.memory_bytes - self->used_bytes;
    return leave(self, OSP_OK);
}

static osp_status allocate(device *base, size_t bytes, void **memory) {
    TRY(admit(base));
    async_device *self = enter(base);
    if (bytes > self->options.memory_bytes - self->used_bytes)
        return leave(self, FAIL(OSP_ERROR_MEMORY, "the test device is out of memory"));
    add_block(self, (span){or_abort(calloc(1, size_max(bytes, 1))), bytes}, self->next_address);
    *memory = (void *)self->next_address; // NOLINT(performance-no-int-to-ptr)
    self->next_address += round_up(bytes, ALIGNMENT) + ALIGNMENT;
    self->used_bytes += bytes;
    self->options.report->peak_bytes = size_max(self->options.report->peak_bytes, self->used_bytes);
    return leave(self, OSP_OK);
}

static void deallocate(device *base, void *memory, size_t bytes) {
    async_device *self = enter(base);
    block *freed = retire(self, memory, bytes, false);
    if (freed) {
        memset(freed->memory.start, 0xff, bytes);
        self->used_bytes -= bytes;
    }
    leave(self, OSP_OK);
}

static osp_status pin(device *base, void *memory, size_t bytes) {
    async_device *self = enter(base);
    if (self->options.pin_fails)
        return leave(self, FAIL(OSP_ERROR_DEVICE, "the test device cannot pin memory"));
    add_block(self, (span){memory, bytes}, 0);
    return leave(self, OSP_OK);
}

static void unpin(device *base, void *memory, size_t bytes) {
    async_device *self = enter(base);
    retire(self, memory, bytes, true);
    leave(self, OSP_OK);
}

/* ---- Events ---- */

static osp_status event_create(device *base, void **event) {
    TRY(admit(base));
    async_device *self = enter(base);
    *event = or_abort(calloc(1, sizeof(mark)));
    self->live_events++;
    return leave(self, OSP_OK);
}

static void event_destroy(device *base, void *event) {
    async_device *self = enter(base);
    free(event);
    self->live_events--;
    leave(self, OSP_OK);
}

static osp_status record(device *base, void *event, void *stream) {
    TRY(admit(base));
    async_device *self = enter(base);
    *(mark *)event = end_of(stream_of(self, stream));
    return leave(self, OSP_OK);
}

static osp_status stream_wait(device *base, void *stream, void *event) {
    TRY(admit(base));
    async_device *self = enter(base);
    lane *waiter = stream_of(self, stream);
    if (!(self->options.ignored_waits & waiter->wait_kind))
        enqueue(waiter, &(job){.after = *(mark *)event});
    return leave(self, OSP_OK);
}

static osp_status host_wait(device *base, void *event) {
    TRY(admit(base));
    async_device *self = enter(base);
    if (!(self->options.ignored_waits & IGNORE_HOST_WAITS))
        run_until(self, *(mark *)event);
    return leave(self, OSP_OK);
}

/* ---- Copies and kernels ---- */

static void run_copy(void *context) {
    const span *uses = ((job *)context)->uses;
    memcpy(uses[0].start, uses[1].start, uses[0].bytes);
}

static osp_status copy_on(device *base, lane *stream, void *to, const void *from, size_t bytes) {
    TRY(admit(base));
    async_device *self = enter(base);
    job wanted = {.work = run_copy, .uses = {{to, bytes}, {(char *)from, bytes}}};
    if (stream != base->download_stream)
        use(self, &wanted, 0, to, bytes);
    if (stream != base->upload_stream)
        use(self, &wanted, 1, from, bytes);
    return leave(self, enqueue(stream, &wanted));
}

static osp_status upload(device *base, void *to, const void *from, size_t bytes) {
    return copy_on(base, base->upload_stream, to, from, bytes);
}

static osp_status download(device *base, void *to, const void *from, size_t bytes) {
    return copy_on(base, base->download_stream, to, from, bytes);
}

static osp_status copy(device *base, void *stream, void *to, const void *from, size_t bytes) {
    return copy_on(base, stream, to, from, bytes);
}

static void run_combine(void *context) {
    kernels_find(NULL)->combine(&((job *)context)->combine);
}

static osp_status combine(device *base, void *stream, const combine_task *task) {
    TRY(admit(base));
    async_device *self = enter(base);
    job wanted = {.work = run_combine, .combine = *task};
    uint64_t read = task->parts > 1 ? task->parts * task->elements : task->valid_elements;
    if (task->parts > 0 && read > 0)
        wanted.combine.in = use(self, &wanted, 0, task->in, wire_bytes(task->in_format, read));
    wanted.combine.out =
        use(self, &wanted, 1, task->out, wire_bytes(task->out_format, task->elements));
    return leave(self, enqueue(stream, &wanted));
}

static void run_accumulate(void *context) {
    kernels_find(NULL)->accumulate(&((job *)context)->accumulate);
}

static osp_status accumulate(device *base, const accumulate_task *task) {
    TRY(admit(base));
    async_device *self = enter(base);
    job wanted = {.work = run_accumulate, .accumulate = *task};
    accumulate_task *own = &wanted.accumulate;
    uint64_t count = task->elements;
    own->source = use(self, &wanted, 0, task->source, count * dtype_bytes(task->source_dtype));
    own->squares = use(self, &wanted, 1, task->squares, grain_count(count) * sizeof(double));
    if (task->sum)
        own->sum = use(self, &wanted, 2, task->sum, count * dtype_bytes(task->sum_dtype));
    return leave(self, enqueue(base->compute_stream, &wanted));
}

static void run_adam(void *context) {
    kernels_find(NULL)->adam(&((job *)context)->adam);
}

static osp_status adam(device *base, const adam_task *task) {
    TRY(admit(base));
    async_device *self = enter(base);
    job wanted = {.work = run_adam, .adam = *task};
    adam_task *own = &wanted.adam;
    uint64_t count = task->elements;
    own->weights = use(self, &wanted, 0, task->weights, count * dtype_bytes(task->dtype));
    own->gradient =
        use(self, &wanted, 1, task->gradient, count * dtype_bytes(task->gradient_dtype));
    own->moments = use(self, &wanted, 2, task->moments, moments_bytes(task->format, count));
    size_t rest_bytes = remainder_bytes((state_layout){task->format, task->dtype});
    if (rest_bytes > 0)
        own->remainder = use(self, &wanted, 3, task->remainder, count * rest_bytes);
    return leave(self, enqueue(base->compute_stream, &wanted));
}

/* ---- Opening, closing, and the caller's side ---- */

static void close_device(device *base) {
    async_device *self = (async_device *)base;
    async_device_finish(base);
    if (self->live_events)
        misuse(self, "events left at close");
    for (block *each = self->blocks, *next; each; each = next) {
        next = each->next;
        if (each->live)
            misuse(self, each->address ? "an allocation left at close" : "a pin left at close");
        if (each->address)
            free(each->memory.start);
        free(each);
    }
    for (lane *each = self->streams, *next; each; each = next) {
        next = each->next;
        free(each);
    }
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static const device_ops operations = {
    .close = close_device,
    .available = available,
    .allocate = allocate,
    .deallocate = deallocate,
    .pin = pin,
    .unpin = unpin,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .record = record,
    .stream_wait = stream_wait,
    .host_wait = host_wait,
    .upload = upload,
    .download = download,
    .copy = copy,
    .combine = combine,
    .accumulate = accumulate,
    .adam = adam,
};

device *async_device_open(const async_device_options *options) {
    async_device *self = or_abort(malloc(sizeof *self));
    *self = (async_device){
        .base = {.ops = &operations, .numa_node = -1, .granule_bytes = ALIGNMENT},
        .options = *options,
        .lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP,
        .random = options->seed,
        .next_address = FIRST_ADDRESS,
    };
    if (!options->report)
        self->options.report = &self->unread_report;
    self->base.upload_stream = add_stream(self, IGNORE_UPLOAD_WAITS);
    self->base.download_stream = add_stream(self, IGNORE_DOWNLOAD_WAITS);
    self->base.compute_stream = add_stream(self, IGNORE_COMPUTE_WAITS);
    self->base.exchange_stream = add_stream(self, IGNORE_EXCHANGE_WAITS);
    self->default_stream = add_stream(self, IGNORE_CALLER_WAITS);
    return &self->base;
}

void *async_device_stream(device *base) {
    async_device *self = enter(base);
    lane *stream = add_stream(self, IGNORE_CALLER_WAITS);
    leave(self, OSP_OK);
    return stream;
}

void async_device_launch(device *base, void *stream, void (*work)(void *context), void *context) {
    async_device *self = enter(base);
    job wanted = {.work = work, .context = context, .is_callers = true};
    leave(self, enqueue(stream_of(self, stream), &wanted));
}

void *async_device_resolve(device *base, const void *address) {
    async_device *self = enter(base);
    char *found;
    translate(self, address, 1, &found);
    pthread_mutex_unlock(&self->lock); /* not `leave`: no work may start inside other work */
    return found;
}

void async_device_finish(device *base) {
    async_device *self = enter(base);
    run_all(self);
    leave(self, OSP_OK);
}
