#include "swap/host_memory.h"

#include "base/error.h"
#include "base/size.h"

#include <errno.h>
#include <numaif.h>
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
    for (size_t offset = 0; offset < bytes; offset += page)
        ((volatile char *)start)[offset] = 0;
    *memory = start;
    return OSP_OK;
}

void host_unmap(void *memory, size_t bytes) {
    munmap(memory, bytes);
}
