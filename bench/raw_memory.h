/* The limit of RAM: a plain loop that reads, changes and writes back every byte of a buffer. */
#pragma once

#include <overspill/overspill.h>

/* The median rate of several passes. Each byte counts twice, as read and as written. */
osp_status raw_memory_limit(uint64_t buffer_bytes, uint64_t threads, double *rate);
