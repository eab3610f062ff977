#include "swap/host_memory.h"

#include "base/crew.h"
#include "base/error.h"
#include "base/size.h"

#include <errno.h>
#include <numaif.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE_BYTES (2 * MIB)

size_t host_page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

/* A preference, not a binding: remote memory is better than none. Containers may refuse it. */
static void prefer_node(void *memory, size_t bytes, int node) {
    unsigned long mask[16] = {0};
    if (node < 0 || (size_t)node >= 8 * sizeof mask)
        return;
    mask[node / 64] = 1UL << node % 64;
    mbind(memory, bytes, MPOL_PREFERRED, mask, 8 * sizeof mask + 1, 0);
}

typedef struct {
    volatile char *memory;
    size_t bytes;
    atomic_size_t taken_bytes;
} fresh_pages;

static void touch(void *context) {
    fresh_pages *self = context;
    size_t page = host_page_bytes();
    for (size_t first;
         (first = atomic_fetch_add(&self->taken_bytes, HUGE_PAGE_BYTES)) < self->bytes;)
        for (size_t at = first; at < size_min(first + HUGE_PAGE_BYTES, self->bytes); at += page)
            self->memory[at] = 0;
}

/* The kernel clears each page on the thread that first touches it, which is most of a start-up. */
static void populate(char *memory, size_t bytes) {
    cpu_set_t cpus = {0};
    if (bytes > HUGE_PAGE_BYTES)
        sched_getaffinity(0, sizeof cpus, &cpus);
    crew_run(touch, &(fresh_pages){.memory = memory, .bytes = bytes}, (size_t)CPU_COUNT(&cpus),
             bytes);
}

osp_status host_map(size_t bytes, int numa_node, void **memory) {
    size_t page = host_page_bytes();
    bytes = round_up(bytes, page);
    size_t slack = bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    char *mapped =
        mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return FAIL(OSP_ERROR_MEMORY, "the system refused %s of memory: %s", SIZE_TEXT(bytes),
                    strerror(errno));
    char *start = mapped;
    if (slack) {
        size_t before = round_up((uintptr_t)mapped, HUGE_PAGE_BYTES) - (uintptr_t)mapped;
        start += before;
        if (before)
            munmap(mapped, before);
        munmap(start + bytes, slack - before);
        madvise(start, bytes, MADV_HUGEPAGE);
    }
    prefer_node(start, bytes, numa_node);
    /* After a fork, copy-on-write could leave a transfer in flight with the wrong page. */
    if (madvise(start, bytes, MADV_DONTFORK) != 0) {
        error_set("memory cannot be kept from child processes: %s", strerror(errno));
        munmap(start, bytes);
        return OSP_ERROR_MEMORY;
    }
    populate(start, bytes);
    *memory = start;
    return OSP_OK;
}

void host_unmap(void *memory, size_t bytes) {
    munmap(memory, bytes);
}
