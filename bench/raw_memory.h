/* The limit of RAM: a plain loop that reads, changes and writes back every byte of a buffer. */
#pragma once

#include <overspill/overspill.h>

/* Of one pass. Each byte counts twice, as read and as written. */
osp_status raw_memory_rate(void *buffer, uint64_t bytes, uint64_t threads, double *rate);
