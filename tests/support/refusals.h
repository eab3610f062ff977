/* Fails the library's Nth allocation, or its Nth call on a file. The linker routes them here. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    REFUSE_MEMORY, /* the heap, mappings and threads */
    REFUSE_FILES,
} refusal_kind;

/* Counts from 1, over all threads. */
void refuse_call(refusal_kind kind, uint64_t number);

/* Refuses no more, and returns whether that call came. */
bool refusals_end(void);
