/* The CPU as the device: every operation is done on the calling thread before it returns. */
#include "swap/device.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "swap/host_memory.h"
#include "swap/machine.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef struct {
    device base;
    const kernel_set *kernels;
} host_device;

static void host_close(device *self) {
    free(self);
}

static osp_status host_available(device *self, uint64_t *bytes) {
    (void)self;
    *bytes = machine_available_bytes();
    return OSP_OK;
}

static osp_status host_allocate(device *self, size_t bytes, void **memory) {
    return host_map(bytes, self->numa_node, memory);
}

static void host_deallocate(device *self, void *memory, size_t bytes) {
    (void)self;
    host_unmap(memory, bytes);
}

/* RLIMIT_MEMLOCK usually forbids the lock. No copy is slower for that, so it is no failure. */
static osp_status host_pin(device *self, void *memory, size_t bytes) {
    (void)self;
    mlock(memory, bytes);
    return OSP_OK;
}

static void host_unpin(device *self, void *memory, size_t bytes) {
    (void)self;
    munlock(memory, bytes);
}

static osp_status host_copy(device *self, void *stream, void *to, const void *from, size_t bytes) {
    (void)self, (void)stream;
    memcpy(to, from, bytes);
    return OSP_OK;
}

static osp_status host_combine(device *self, void *stream, const combine_task *task) {
    (void)stream;
    fenv_t callers = enter_default_arithmetic();
    ((host_device *)self)->kernels->combine(task);
    fesetenv(&callers);
    return OSP_OK;
}

static osp_status host_accumulate(device *self, const accumulate_task *task) {
    fenv_t callers = enter_default_arithmetic();
    ((host_device *)self)->kernels->accumulate(task);
    fesetenv(&callers);
    return OSP_OK;
}

static const device_ops host_ops = {
    .close = host_close,
    .available = host_available,
    .allocate = host_allocate,
    .deallocate = host_deallocate,
    .pin = host_pin,
    .unpin = host_unpin,
    .copy = host_copy,
    .combine = host_combine,
    .accumulate = host_accumulate,
};

osp_status device_open_host(const kernel_set *kernels, int numa_node, device **opened) {
    host_device *self = malloc(sizeof *self);
    if (!self)
        return FAIL_NO_MEMORY();
    *self = (host_device){
        .base = {.ops = &host_ops,
                 .is_host = true,
                 .numa_node = numa_node,
                 .granule_bytes = host_page_bytes()},
        .kernels = kernels,
    };
    *opened = &self->base;
    return OSP_OK;
}
