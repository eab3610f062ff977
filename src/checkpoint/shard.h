/* One rank's file in a checkpoint. Its preamble, which the manifest vouches for, is the safetensors
 * header, the checksums of all that follows, and the caller's extras. After it come the rank's
 * parts of the tensors, each padded for direct I/O. */
#pragma once

#include "src/checkpoint/manifest.h"
#include "src/checkpoint/safetensors.h"
#include "swap/lanes.h"

#define CHECKSUMS_NAME "checksums"

/* Each run of this many elements has a checksum, and the last one's covers the padding. */
enum {
    CHECKED_ELEMENTS = 16384
};

typedef enum {
    ARRAY_WEIGHTS, /* the fp32 master where there is one, since the weights are its rounding */
    ARRAY_EXP_AVG,
    ARRAY_EXP_AVG_SQ,
    ARRAY_KINDS,
} array_kind;

extern const char *const array_prefixes[ARRAY_KINDS];
extern const char *const extra_prefixes[OSP_EXTRA_KINDS];

/* All zeros is closed. */
typedef struct {
    char *file;
    int fd;
    char *preamble;
    safetensors_header header;
    const char **checksums; /* where each array's are in the preamble; NULL if it has none */
    osp_extra *extras;
    size_t extra_count;
} shard;

/* Reads and checks the preamble. Close the shard either way. */
osp_status shard_open(shard *self, const char *file, const saved_shard *expected);
void shard_close(shard *self);

/* The part of shard_open that reads no file. `preamble` must be set. */
osp_status shard_parse(shard *self, uint64_t preamble_bytes, uint64_t file_bytes);

/* Checks that the shard holds `elements` of a tensor, so that shard_read may be asked for them. */
osp_status shard_expect(const shard *self, const saved_tensor *t, uint64_t elements);

/* Whole checked runs of one array, on their way into memory. */
typedef struct {
    const shard *holder;
    const safetensors_array *array;
    uint64_t first_run, bytes;
    char *memory;
} shard_run;

/* Reads that are in flight together. None is left after a failure. */
typedef struct {
    lane *worker;
    shard_run reads[ARRAY_KINDS];
    size_t count;
} read_batch;

/* Waits for the reads and checks them. Their values are not valid before this. */
osp_status read_batch_finish(read_batch *batch);

/* Reads a stretch of an array, through the rest of the lane's scratch, and stores it as
 * `dtype` unless `values` is NULL. Moments that were not saved are zeros. */
osp_status shard_read(const shard *self, read_batch *batch, array_kind kind, const char *name,
                      uint64_t first, uint64_t count, osp_dtype dtype, char *values);

/* Refuses an extra that could not be written, or could be written outside its folder. */
osp_status extra_check(const osp_extra *extra, shape *extents);
