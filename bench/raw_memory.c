#include "bench/raw_memory.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "bench/loops.h"
#include "bench/workers.h"

#include <stdatomic.h>

/* Threads claim pieces as they go, so that one slow core does not hold up the pass. */
#define PIECE_BYTES (4 * MIB)

typedef struct {
    char *buffer;
    uint64_t bytes;
    atomic_uint_fast64_t claimed_bytes;
} memory_pass;

WIDEST_VECTORS static void increment(uint32_t *words, size_t count) {
    for (size_t i = 0; i < count; i++)
        words[i]++;
}

static osp_status modify_pieces(void *context, size_t member) {
    (void)member;
    memory_pass *pass = context;
    for (uint64_t at; (at = atomic_fetch_add(&pass->claimed_bytes, PIECE_BYTES)) < pass->bytes;)
        increment((uint32_t *)(pass->buffer + at),
                  size_min(PIECE_BYTES, pass->bytes - at) / sizeof(uint32_t));
    return OSP_OK;
}

osp_status raw_memory_rate(void *buffer, uint64_t bytes, uint64_t threads, double *rate) {
    memory_pass pass = {.buffer = buffer, .bytes = bytes};
    double start = clock_seconds();
    TRY(workers_run(threads, modify_pieces, &pass));
    *rate = 2 * (double)bytes / (clock_seconds() - start);
    return OSP_OK;
}
