/* Page-aligned, zeroed host blocks that are safe for direct I/O and DMA. */
#pragma once

#include <overspill/overspill.h>

/* Prefers `numa_node`, unless that is -1. The pages are resident on return. */
osp_status host_map(size_t bytes, int numa_node, void **memory);
void host_unmap(void *memory, size_t bytes);

size_t host_page_bytes(void);
