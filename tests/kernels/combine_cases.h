/* The combine kernel against a plain reference, for any implementation of it. */
#pragma once

#include "kernels/kernels.h"

/* Runs a task whose arrays are in host memory. `in_bytes` of its input may be read. */
typedef void combiner(const void *context, const combine_task *task, size_t in_bytes);

/* Every pair of formats, with several counts of parts, ragged ends and extreme values. */
void expect_combine_is_right(combiner *run, const void *context);
