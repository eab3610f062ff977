#include "bench/raw_memory.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "bench/loops.h"
#include "bench/sample.h"
#include "bench/team.h"
#include "swap/host_memory.h"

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

osp_status raw_memory_limit(uint64_t buffer_bytes, uint64_t threads, double *rate) {
    void *buffer;
    TRY(host_map(buffer_bytes, -1, &buffer));
    sample samples[SAMPLES];
    osp_status status = OSP_OK;
    for (size_t i = 0; i < SAMPLES && status == OSP_OK; i++) {
        memory_pass pass = {.buffer = buffer, .bytes = buffer_bytes};
        double start = clock_seconds();
        status = team_run(threads, modify_pieces, &pass);
        samples[i] = (sample){clock_seconds() - start, buffer_bytes, buffer_bytes};
    }
    host_unmap(buffer, buffer_bytes);
    if (status == OSP_OK)
        *rate = sample_rate(sample_median(samples));
    return status;
}
