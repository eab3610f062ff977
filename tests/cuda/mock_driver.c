#include "tests/cuda/mock_driver.h"

#include "base/size.h"
#include "tests/support/async_device.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The header gives each definition below its versioned symbol. */
#pragma GCC visibility push(default)
#include <cuda.h>
mock_controls mock_cuda = {.version = CUDA_VERSION, .memory_bytes = GIB};
#pragma GCC visibility pop

#define RULE(condition) ((condition) ? (void)0 : breach(__func__, #condition))

typedef enum {
    ALLOCATION,
    PIN,
    STREAM,
    EVENT,
    MODULE,
} resource_kind;

typedef struct resource {
    struct resource *next;
    resource_kind kind;
    uintptr_t start;
    size_t bytes;
} resource;

/* Guards what follows. Queued work takes no part in it, so calls may hold it while they wait. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool initialised, lost;
static int retains;
static resource *resources;
static async_device_report report;

static _Thread_local int pushes;

static _Noreturn void breach(const char *call, const char *rule) {
    fprintf(stderr, "mock libcuda: %s requires %s\n", call, rule);
    abort();
}

static void *as_pointer(uintptr_t address) {
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

static void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    RULE(memory);
    return memory;
}

/* ---- Live handles ---- */

static void add(resource_kind kind, const void *start, size_t bytes) {
    resource *added = allocate(sizeof *added);
    *added = (resource){resources, kind, (uintptr_t)start, bytes};
    resources = added;
}

static resource **overlapping(resource_kind kind, const void *start, size_t bytes) {
    resource **each = &resources;
    while (*each && ((*each)->kind != kind || (*each)->start >= (uintptr_t)start + bytes ||
                     (uintptr_t)start >= (*each)->start + (*each)->bytes))
        each = &(*each)->next;
    return each;
}

static bool within(resource_kind kind, const void *start, size_t bytes) {
    const resource *found = *overlapping(kind, start, 1);
    return found && (uintptr_t)start + bytes <= found->start + found->bytes;
}

static bool is_live(resource_kind kind, const void *handle) {
    return within(kind, handle, 1);
}

/* Returns its size. */
static size_t retire(resource_kind kind, const void *handle) {
    resource **link = overlapping(kind, handle, 1), *found = *link;
    RULE(found && found->start == (uintptr_t)handle);
    size_t bytes = found->bytes;
    *link = found->next;
    free(found);
    return bytes;
}

/* ---- Calls in the context ---- */

static device *begin(const char *call, CUstream stream) {
    pthread_mutex_lock(&lock);
    if (pushes == 0 || retains == 0)
        breach(call, "a current context on the calling thread");
    if (stream && !is_live(STREAM, stream))
        breach(call, "a live stream");
    if (mock_cuda.calls_left > 0 && --mock_cuda.calls_left == 0) {
        async_device_finish(mock_cuda.device);
        lost = true;
    }
    return mock_cuda.device;
}

static CUresult end(CUresult result) {
    result = lost ? CUDA_ERROR_ILLEGAL_ADDRESS : result;
    pthread_mutex_unlock(&lock);
    return result;
}

/* Calls that free something use `begin` itself, so that leaks show after a failure too. */
#define BEGIN(dev, stream)                                                                         \
    device *(dev) = begin(__func__, stream);                                                       \
    if (lost)                                                                                      \
    return end(CUDA_SUCCESS)

/* ---- The driver and the context ---- */

CUresult cuInit(unsigned Flags) {
    RULE(Flags == 0);
    initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *driverVersion) {
    *driverVersion = mock_cuda.version;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **pStr) {
    *pStr = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : NULL;
    return *pStr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* Not 0, to tell a handle from an ordinal. */
enum {
    HANDLE = 7
};

CUresult cuDeviceGet(CUdevice *dev, int ordinal) {
    RULE(initialised);
    *dev = HANDLE;
    return ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetPCIBusId(char *pciBusId, int len, CUdevice dev) {
    RULE(initialised && dev == HANDLE && len >= 13);
    snprintf(pciBusId, (size_t)len, "0000:FF:1F.0");
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    pthread_mutex_lock(&lock);
    RULE(initialised && dev == HANDLE);
    if (retains++ == 0)
        mock_cuda.device = async_device_open(&(async_device_options){
            .seed = mock_cuda.seed, .memory_bytes = mock_cuda.memory_bytes, .report = &report});
    *pctx = (CUcontext)mock_cuda.device;
    return end(CUDA_SUCCESS);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
    pthread_mutex_lock(&lock);
    RULE(dev == HANDLE && retains > 0);
    if (--retains == 0) {
        /* Under PyTorch the context lives on, so whatever is left here would leak. */
        RULE(!resources && pushes == 0);
        mock_cuda.device->ops->close(mock_cuda.device);
        if (report.misuses)
            breach("the test device", report.first_misuse);
        mock_cuda.device = NULL;
        lost = false;
    }
    return end(CUDA_SUCCESS);
}

__attribute__((destructor)) static void unload(void) {
    RULE(retains == 0);
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
    RULE(ctx && ctx == (CUcontext)mock_cuda.device && pushes < 2);
    pushes++;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx) {
    RULE(pushes > 0);
    pushes--;
    *pctx = (CUcontext)mock_cuda.device;
    return CUDA_SUCCESS;
}

/* ---- Streams and events ---- */

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags) {
    BEGIN(dev, NULL);
    /* The test device never orders a stream with the default one. */
    RULE(Flags == CU_STREAM_NON_BLOCKING);
    add(STREAM, *phStream = async_device_stream(dev), 1);
    return end(CUDA_SUCCESS);
}

CUresult cuStreamDestroy(CUstream hStream) {
    begin(__func__, hStream);
    retire(STREAM, hStream);
    return end(CUDA_SUCCESS);
}

CUresult cuStreamSynchronize(CUstream hStream) {
    BEGIN(dev, hStream);
    void *event;
    dev->ops->event_create(dev, &event);
    dev->ops->record(dev, event, hStream);
    dev->ops->host_wait(dev, event);
    dev->ops->event_destroy(dev, event);
    return end(CUDA_SUCCESS);
}

/* Work runs only inside calls to the test device, so asking has to finish it. */
CUresult cuStreamQuery(CUstream hStream) {
    return cuStreamSynchronize(hStream);
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
    BEGIN(dev, hStream);
    RULE(is_live(EVENT, hEvent) && Flags == 0);
    dev->ops->stream_wait(dev, hStream, hEvent);
    return end(CUDA_SUCCESS);
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
    BEGIN(dev, NULL);
    RULE(!(Flags & ~(CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC)));
    void *event;
    dev->ops->event_create(dev, &event);
    add(EVENT, *phEvent = event, 1);
    return end(CUDA_SUCCESS);
}

CUresult cuEventDestroy(CUevent hEvent) {
    device *dev = begin(__func__, NULL);
    retire(EVENT, hEvent);
    dev->ops->event_destroy(dev, hEvent);
    return end(CUDA_SUCCESS);
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    BEGIN(dev, hStream);
    RULE(is_live(EVENT, hEvent));
    dev->ops->record(dev, hEvent, hStream);
    return end(CUDA_SUCCESS);
}

CUresult cuEventSynchronize(CUevent hEvent) {
    BEGIN(dev, NULL);
    RULE(is_live(EVENT, hEvent));
    dev->ops->host_wait(dev, hEvent);
    return end(CUDA_SUCCESS);
}

/* ---- Memory ---- */

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    BEGIN(dev, NULL);
    dev->ops->available(dev, free);
    *total = mock_cuda.memory_bytes;
    return end(CUDA_SUCCESS);
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    BEGIN(dev, NULL);
    RULE(bytesize > 0);
    void *memory;
    if (dev->ops->allocate(dev, bytesize, &memory) != OSP_OK)
        return end(CUDA_ERROR_OUT_OF_MEMORY);
    memset(async_device_resolve(dev, memory), 0xff, bytesize); /* the driver does not clear it */
    add(ALLOCATION, memory, bytesize);
    *dptr = (CUdeviceptr)memory;
    return end(CUDA_SUCCESS);
}

CUresult cuMemFree(CUdeviceptr dptr) {
    device *dev = begin(__func__, NULL);
    dev->ops->deallocate(dev, as_pointer(dptr), retire(ALLOCATION, as_pointer(dptr)));
    return end(CUDA_SUCCESS);
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned Flags) {
    begin(__func__, NULL);
    RULE(bytesize > 0 && Flags == 0 && !*overlapping(PIN, p, bytesize));
    if (!lost && !mock_cuda.pin_fails)
        add(PIN, p, bytesize);
    return end(mock_cuda.pin_fails ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS);
}

CUresult cuMemHostUnregister(void *p) {
    begin(__func__, NULL);
    retire(PIN, p);
    return end(CUDA_SUCCESS);
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr) {
    begin(__func__, NULL);
    bool on_device = is_live(ALLOCATION, as_pointer(ptr));
    if (lost || (!on_device && !is_live(PIN, as_pointer(ptr))))
        return end(CUDA_ERROR_INVALID_VALUE);
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        *(unsigned *)data = on_device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    } else {
        RULE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        *(int *)data = 0;
    }
    return end(CUDA_SUCCESS);
}

/* ---- Queued work ---- */

/* A kernel, a copy, or with no source a fill. `words` are the task, or the target and source. */
typedef struct {
    const mock_kernel *kernel;
    unsigned blocks, threads;
    size_t bytes;
    unsigned char fill;
    void *words[32];
    bool on_device[32];
} work;

/* Addresses are resolved only now, so memory that was freed in the meantime is noticed. */
static void run(void *context) {
    work *self = context;
    for (size_t i = 0; i < LENGTH(self->words); i++)
        if (self->on_device[i])
            self->words[i] = async_device_resolve(mock_cuda.device, self->words[i]);
    if (self->kernel)
        mock_kernel_run(self->kernel, self->blocks, self->threads, self->words);
    else if (self->words[1])
        memcpy(self->words[0], self->words[1], self->bytes);
    else
        memset(self->words[0], self->fill, self->bytes);
    free(self);
}

static CUresult enqueue(device *dev, CUstream stream, const work *wanted) {
    async_device_launch(dev, stream, run, memcpy(allocate(sizeof *wanted), wanted, sizeof *wanted));
    return end(CUDA_SUCCESS);
}

/* Copies of pageable memory are queued too: the driver may block for them, but need not. */
static CUresult transfer(CUstream stream, work wanted) {
    BEGIN(dev, stream);
    for (size_t i = 0; i < 2; i++)
        RULE(wanted.on_device[i] ? within(ALLOCATION, wanted.words[i], wanted.bytes)
                                 : within(PIN, wanted.words[i], wanted.bytes) || !wanted.words[i] ||
                                       !*overlapping(PIN, wanted.words[i], wanted.bytes));
    return enqueue(dev, stream, &wanted);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
    return transfer(hStream, (work){.bytes = N, uc, {as_pointer(dstDevice)}, {true}});
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
                           CUstream hStream) {
    return transfer(hStream, (work){.bytes = ByteCount,
                                    .words = {as_pointer(dstDevice), (void *)srcHost},
                                    .on_device = {true, false}});
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    return transfer(hStream, (work){.bytes = ByteCount,
                                    .words = {dstHost, as_pointer(srcDevice)},
                                    .on_device = {false, true}});
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    RULE(dstDevice + ByteCount <= srcDevice || srcDevice + ByteCount <= dstDevice);
    return transfer(hStream, (work){.bytes = ByteCount,
                                    .words = {as_pointer(dstDevice), as_pointer(srcDevice)},
                                    .on_device = {true, true}});
}

/* ---- Kernels ---- */

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    static const uint32_t fatbin_magic = 0xba55ed50;
    begin(__func__, NULL);
    RULE((uintptr_t)image % 8 == 0 && *(const uint32_t *)image == fatbin_magic);
    if (lost || mock_cuda.lacks_kernel_image)
        return end(CUDA_ERROR_NO_BINARY_FOR_GPU);
    add(MODULE, *module = allocate(1), 1);
    return end(CUDA_SUCCESS);
}

CUresult cuModuleUnload(CUmodule hmod) {
    begin(__func__, NULL);
    retire(MODULE, hmod);
    free(hmod);
    return end(CUDA_SUCCESS);
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    begin(__func__, NULL);
    RULE(is_live(MODULE, hmod));
    *hfunc = (CUfunction)mock_kernel_find(name);
    return end(*hfunc ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND);
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra) {
    BEGIN(dev, hStream);
    work wanted = {.kernel = (const mock_kernel *)f, .blocks = gridDimX, .threads = blockDimX};
    RULE(gridDimX > 0 && gridDimX <= INT32_MAX && gridDimY == 1 && gridDimZ == 1);
    RULE(blockDimX == BLOCK_ELEMENTS && blockDimY == 1 && blockDimZ == 1);
    RULE(sharedMemBytes == 0 && !extra && wanted.kernel->task_bytes <= sizeof wanted.words);
    memcpy(wanted.words, kernelParams[0], wanted.kernel->task_bytes);
    /* No count or float in a task looks like one of the test device's addresses. */
    for (size_t i = 0; i < LENGTH(wanted.words); i++)
        wanted.on_device[i] = is_live(ALLOCATION, wanted.words[i]);
    mock_cuda.launches++;
    return enqueue(dev, hStream, &wanted);
}
