/* A GPU, through the driver API, in the primary context that the CUDA runtime and PyTorch use. */
#include "swap/device.h"

#include "base/error.h"
#include "base/size.h"
#include "swap/cuda_driver.h"
#include "swap/machine.h"

#include <stdlib.h>

/* kernels/cuda.cu, compiled for every architecture. */
extern const unsigned long long cuda_kernels_image[];

typedef struct {
    device base;
    cuda_driver driver;
    int index;
    CUdevice handle;
    CUcontext context;
    CUmodule module;
    CUfunction adam, compact_adam, accumulate, combine;
} cuda_device;

static cuda_device *cuda_of(device *base) {
    return (cuda_device *)base;
}

static CUresult pop_context(cuda_device *self, CUresult result) {
    CUcontext popped;
    CUresult pop_result = self->driver.cuCtxPopCurrent(&popped);
    return result != CUDA_SUCCESS ? result : pop_result;
}

/* Workers have no current context, and a caller's may be another GPU's, so each call pushes ours.
 */
#define IN_CONTEXT(self, function, ...)                                                            \
    ((self)->driver.cuCtxPushCurrent((self)->context) == CUDA_SUCCESS                              \
         ? pop_context(self, (self)->driver.function(__VA_ARGS__))                                 \
         : CUDA_ERROR_INVALID_CONTEXT)

#define CUDA(base, function, ...)                                                                  \
    cuda_check(&cuda_of(base)->driver, IN_CONTEXT(cuda_of(base), function, __VA_ARGS__), #function)

static osp_status cuda_available(device *self, uint64_t *bytes) {
    size_t free_bytes = 0, total_bytes;
    TRY(CUDA(self, cuMemGetInfo, &free_bytes, &total_bytes));
    *bytes = free_bytes;
    return OSP_OK;
}

static void cuda_deallocate(device *self, void *memory, size_t bytes) {
    (void)bytes;
    (void)IN_CONTEXT(cuda_of(self), cuMemFree, (CUdeviceptr)memory);
}

static osp_status cuda_allocate(device *self, size_t bytes, void **memory) {
    CUdeviceptr address = 0;
    CUresult result = IN_CONTEXT(cuda_of(self), cuMemAlloc, &address, bytes);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return FAIL(OSP_ERROR_MEMORY, "the GPU has no room for %s more", SIZE_TEXT(bytes));
    TRY(cuda_check(&cuda_of(self)->driver, result, "cuMemAlloc"));
    *memory = (void *)address; /* NOLINT(performance-no-int-to-ptr) */
    osp_status status = CUDA(self, cuMemsetD8Async, address, 0, bytes, self->compute_stream);
    if (status == OSP_OK)
        status = CUDA(self, cuStreamSynchronize, self->compute_stream);
    if (status != OSP_OK)
        cuda_deallocate(self, *memory, bytes);
    return status;
}

/* A kernel that is given any other address ends the context, and the caller's work with it. */
static bool cuda_holds(device *self, const void *memory) {
    unsigned type = 0;
    int index = -1;
    CUresult result = IN_CONTEXT(cuda_of(self), cuPointerGetAttribute, &type,
                                 CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)memory);
    if (result == CUDA_SUCCESS)
        result = IN_CONTEXT(cuda_of(self), cuPointerGetAttribute, &index,
                            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (CUdeviceptr)memory);
    /* A lost context is not the address's fault, and the next call reports it. */
    if (result != CUDA_SUCCESS)
        return result != CUDA_ERROR_INVALID_VALUE;
    return type == CU_MEMORYTYPE_DEVICE && index == cuda_of(self)->index;
}

static osp_status cuda_pin(device *self, void *memory, size_t bytes) {
    return CUDA(self, cuMemHostRegister, memory, bytes, 0);
}

static void cuda_unpin(device *self, void *memory, size_t bytes) {
    (void)bytes;
    (void)IN_CONTEXT(cuda_of(self), cuMemHostUnregister, memory);
}

static osp_status cuda_event_create(device *self, void **event) {
    /* A lane that waits must sleep: Adam needs the cores. */
    CUevent created = NULL;
    TRY(CUDA(self, cuEventCreate, &created, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC));
    *event = created;
    return OSP_OK;
}

static void cuda_event_destroy(device *self, void *event) {
    (void)IN_CONTEXT(cuda_of(self), cuEventDestroy, event);
}

static osp_status cuda_record(device *self, void *event, void *stream) {
    return CUDA(self, cuEventRecord, event, stream);
}

static osp_status cuda_stream_wait(device *self, void *stream, void *event) {
    return CUDA(self, cuStreamWaitEvent, stream, event, 0);
}

static osp_status cuda_host_wait(device *self, void *event) {
    return CUDA(self, cuEventSynchronize, event);
}

static osp_status cuda_upload(device *self, void *to, const void *from, size_t bytes) {
    return CUDA(self, cuMemcpyHtoDAsync, (CUdeviceptr)to, from, bytes, self->upload_stream);
}

static osp_status cuda_download(device *self, void *to, const void *from, size_t bytes) {
    return CUDA(self, cuMemcpyDtoHAsync, to, (CUdeviceptr)from, bytes, self->download_stream);
}

static osp_status cuda_copy(device *self, void *stream, void *to, const void *from, size_t bytes) {
    return CUDA(self, cuMemcpyDtoDAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}

/* The driver copies the task before it returns. */
static osp_status launch(device *self, void *stream, CUfunction kernel, uint64_t blocks,
                         const void *task) {
    void *arguments[] = {(void *)task};
    return CUDA(self, cuLaunchKernel, kernel, (unsigned)blocks, 1, 1, BLOCK_ELEMENTS, 1, 1, 0,
                stream, arguments, NULL);
}

static osp_status cuda_combine(device *self, void *stream, const combine_task *task) {
    return launch(self, stream, cuda_of(self)->combine, task->elements / BLOCK_ELEMENTS, task);
}

static osp_status cuda_accumulate(device *self, const accumulate_task *task) {
    return launch(self, self->compute_stream, cuda_of(self)->accumulate,
                  grain_count(task->elements), task);
}

static osp_status cuda_adam(device *self, const adam_task *task) {
    if (task->format == STATE_INT8)
        return launch(self, self->compute_stream, cuda_of(self)->compact_adam,
                      divide_up(task->elements, CUDA_COMPACT_TILE), task);
    return launch(self, self->compute_stream, cuda_of(self)->adam,
                  divide_up(task->elements, CUDA_ADAM_TILE), task);
}

static osp_status cuda_enter(device *base) {
    cuda_device *self = cuda_of(base);
    return cuda_check(&self->driver, self->driver.cuCtxPushCurrent(self->context),
                      "cuCtxPushCurrent");
}

static void cuda_leave(device *self) {
    pop_context(cuda_of(self), CUDA_SUCCESS);
}

static osp_status cuda_is_idle(device *self, void *stream, bool *idle) {
    CUresult result = IN_CONTEXT(cuda_of(self), cuStreamQuery, stream);
    *idle = result != CUDA_ERROR_NOT_READY;
    return *idle ? cuda_check(&cuda_of(self)->driver, result, "cuStreamQuery") : OSP_OK;
}

static void cuda_close(device *base) {
    cuda_device *self = cuda_of(base);
    void *streams[] = {base->upload_stream, base->download_stream, base->compute_stream,
                       base->exchange_stream};
    for (size_t i = 0; i < LENGTH(streams); i++)
        if (streams[i])
            (void)IN_CONTEXT(self, cuStreamDestroy, streams[i]);
    if (self->module)
        (void)IN_CONTEXT(self, cuModuleUnload, self->module);
    if (self->context)
        self->driver.cuDevicePrimaryCtxRelease(self->handle);
    free(self);
}

static const device_ops cuda_ops = {
    .close = cuda_close,
    .available = cuda_available,
    .allocate = cuda_allocate,
    .deallocate = cuda_deallocate,
    .holds = cuda_holds,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .event_create = cuda_event_create,
    .event_destroy = cuda_event_destroy,
    .record = cuda_record,
    .stream_wait = cuda_stream_wait,
    .host_wait = cuda_host_wait,
    .upload = cuda_upload,
    .download = cuda_download,
    .copy = cuda_copy,
    .combine = cuda_combine,
    .accumulate = cuda_accumulate,
    .adam = cuda_adam,
    .enter = cuda_enter,
    .leave = cuda_leave,
    .is_idle = cuda_is_idle,
};

static osp_status create_stream(device *self, void **stream) {
    /* Non-blocking, or the default stream, which PyTorch computes on, would wait for each copy. */
    CUstream created = NULL;
    TRY(CUDA(self, cuStreamCreate, &created, CU_STREAM_NON_BLOCKING));
    *stream = created;
    return OSP_OK;
}

static osp_status load_kernels(cuda_device *self) {
    TRY(CUDA(&self->base, cuModuleLoadData, &self->module, cuda_kernels_image));
    TRY(CUDA(&self->base, cuModuleGetFunction, &self->adam, self->module, "overspill_adam"));
    TRY(CUDA(&self->base, cuModuleGetFunction, &self->compact_adam, self->module,
             "overspill_compact_adam"));
    TRY(CUDA(&self->base, cuModuleGetFunction, &self->combine, self->module, "overspill_combine"));
    return CUDA(&self->base, cuModuleGetFunction, &self->accumulate, self->module,
                "overspill_accumulate");
}

static osp_status start(cuda_device *self) {
    cuda_driver *driver = &self->driver;
    device *base = &self->base;
    TRY(cuda_driver_load(driver));
    if (cuda_check(driver, driver->cuDeviceGet(&self->handle, self->index), "cuDeviceGet"))
        return FAIL(OSP_ERROR_DEVICE, "there is no GPU %d: %s", self->index, osp_last_error());
    TRY(cuda_check(driver, driver->cuDevicePrimaryCtxRetain(&self->context, self->handle),
                   "cuDevicePrimaryCtxRetain"));
    if (driver->cuDeviceGetPCIBusId(base->address, sizeof base->address, self->handle) ==
        CUDA_SUCCESS)
        base->numa_node = machine_node_of_pci(base->address);
    if (load_kernels(self) != OSP_OK)
        return FAIL(OSP_ERROR_DEVICE,
                    "the kernels, built with CUDA %d.%d, do not load on GPU %d (a V100 needs a "
                    "CUDA 12 build): %s",
                    CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10, self->index, osp_last_error());
    TRY(create_stream(base, &base->upload_stream));
    TRY(create_stream(base, &base->download_stream));
    TRY(create_stream(base, &base->exchange_stream));
    return create_stream(base, &base->compute_stream);
}

osp_status device_open_cuda(int index, device **opened) {
    cuda_device *self = malloc(sizeof *self);
    if (!self)
        return FAIL_NO_MEMORY();
    *self = (cuda_device){
        .base = {.ops = &cuda_ops, .numa_node = -1, .granule_bytes = 2 * MIB},
        .index = index,
    };
    osp_status status = start(self);
    if (status == OSP_OK)
        *opened = &self->base;
    else
        cuda_close(&self->base);
    return status;
}
