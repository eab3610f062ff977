/* A stand-in for libcuda.so.1. It aborts on any breach of the driver API's rules, queues its work
 * on the test device, and runs kernels/cuda.cu on the CPU. It is no evidence about a real GPU. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Exported as `mock_cuda`. Change it only while no call is running. */
typedef struct {
    int version;
    uint64_t memory_bytes, seed; /* read when the context is created */
    bool pin_fails, lacks_kernel_image;
    /* The context is lost, as after a bad access, in the call that takes this to 0. */
    uint64_t calls_left;

    struct device *device; /* the test device behind a live context; its streams are CUstreams */
    uint64_t launches;
} mock_controls;

/* A kernel of kernels/cuda.cu. Each takes one task by value. */
typedef struct {
    const char *name;
    size_t task_bytes;
    void (*thread)(const void *task);
} mock_kernel;

const mock_kernel *mock_kernel_find(const char *name);

/* Runs a whole grid. One launch at a time. */
void mock_kernel_run(const mock_kernel *kernel, unsigned blocks, unsigned threads,
                     const void *task);
